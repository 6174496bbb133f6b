#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <new>

#include "require.h"

namespace duplexrt::cuda {

inline constexpr int kBlockThreads = 256;

inline void check_cuda(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  require<std::runtime_error>(status == cudaSuccess, cudaGetErrorString(status));
}

// Launches `columns` threads for each of `rows`. blockIdx.x is the row; column_index() can exceed `columns`.
template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), std::int64_t rows, std::int64_t columns,
                   cudaStream_t stream, Arguments... arguments) {
  if (rows == 0 || columns == 0) return;
  const std::int64_t blocks = (columns + kBlockThreads - 1) / kBlockThreads;
  require(rows <= INT32_MAX && blocks <= UINT16_MAX, "the array is too large for one launch");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(rows), unsigned(blocks));
  config.blockDim = dim3(kBlockThreads);
  config.stream = stream;
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

__device__ inline int column_index() { return int(blockIdx.y * kBlockThreads + threadIdx.x); }

template <class Element>
__global__ void copy_strided(const Element* source, std::int64_t source_stride, Element* destination,
                             std::int64_t destination_stride, std::int64_t width) {
  if (column_index() < width)
    destination[blockIdx.x * destination_stride + column_index()] =
        source[blockIdx.x * source_stride + column_index()];
}

}  // namespace duplexrt::cuda
