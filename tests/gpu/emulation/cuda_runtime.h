// A minimal CUDA emulation that runs the kernel sources on a CPU. It tests their indexing and barriers, and
// no GPU-specific behavior.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __grid_constant__
#define __shared__ static

struct dim3 {
  dim3(unsigned columns = 1, unsigned rows = 1) : x(columns), y(rows) {}
  unsigned x, y;
};
inline dim3 gridDim, blockIdx, threadIdx;

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation };
enum cudaMemcpyKind { cudaMemcpyHostToDevice };
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "failed"; }
inline cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  return *data = std::malloc(bytes), cudaSuccess;
}
inline void cudaFree(void* data) { std::free(data); }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaMemcpyAsync(void* destination, const void* source, std::size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  return std::memcpy(destination, source, bytes), cudaSuccess;
}
inline cudaError_t cudaMemsetAsync(void* destination, int byte, std::size_t bytes, cudaStream_t) {
  return std::memset(destination, byte, bytes), cudaSuccess;
}
inline void atomicMax(int* target, int value) { *target = std::max(*target, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

namespace emulation {

// Threads are fibers that yield at each barrier. They run in reverse order to expose ordering assumptions.
struct Fiber {
  ucontext_t context;
  char stack[32768];
};
inline std::vector<Fiber> fibers(256);
inline ucontext_t scheduler;
inline std::function<void()> kernel_body;
inline bool is_at_barrier;

inline void run_block(unsigned thread_count) {
  for (bool is_first_pass = true; is_first_pass || is_at_barrier; is_first_pass = false) {
    is_at_barrier = false;
    for (unsigned thread = thread_count; thread-- > 0;) {
      threadIdx.x = thread;
      if (is_first_pass && thread + 1 < thread_count && !is_at_barrier) {  // this kernel has no barriers
        kernel_body();
        continue;
      }
      Fiber& fiber = fibers[thread];
      if (is_first_pass) {
        getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
        fiber.context.uc_link = &scheduler;
        makecontext(&fiber.context, +[] { kernel_body(); }, 0);
      }
      swapcontext(&scheduler, &fiber.context);
    }
  }
}

}  // namespace emulation

inline void __syncthreads() {
  emulation::is_at_barrier = true;
  swapcontext(&emulation::fibers[threadIdx.x].context, &emulation::scheduler);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  gridDim = config->gridDim;
  emulation::kernel_body = [&] { kernel(arguments...); };
  for (unsigned block = gridDim.x * gridDim.y; block-- > 0;) {
    blockIdx = dim3(block % gridDim.x, block / gridDim.x);
    emulation::run_block(config->blockDim.x);
  }
  return cudaSuccess;
}
