// The CUDA kernels. Arrays are in device memory, and work is queued asynchronously on one stream.
#pragma once

#include <cuda_runtime.h>

#include <memory>

#include "kv_window.h"
#include "log_mel.h"
#include "overlap.h"

namespace duplexrt::cuda {

struct DeviceFree {
  void operator()(void* data) const { cudaFree(data); }
};

template <class Element>
using DeviceMemory = std::unique_ptr<Element, DeviceFree>;

class LogMel {
 public:
  LogMel(int mel_bins, cudaStream_t stream);

  // Equivalent to compute_log_mel.
  void compute(const float* samples, std::int64_t sample_count, float* out, float peak_level = NAN);
  int mel_bins() const { return mel_bins_; }

 private:
  const int mel_bins_;
  const cudaStream_t stream_;
  DeviceMemory<Twiddles> twiddles_;
  DeviceMemory<MelFilter> filters_;
  DeviceMemory<float> weights_;
  DeviceMemory<int> peak_bits_;
};

// Equivalent to the CPU flatten. `ids` is in host memory and must have passed validate_ids.
void flatten(TypedBuffer table, const std::int64_t* ids, std::int64_t count, const float* media,
             std::int64_t width, float* out, cudaStream_t stream);

// Writes the argmax of logits + bias over the first `candidate_count` columns of each row. The lowest ID wins
// a tie.
void select_tokens(const float* logits, std::int64_t row_count, std::int64_t row_stride, const float* bias,
                   int candidate_count, int* tokens, cudaStream_t stream);

class KvWindow : public duplexrt::KvWindow {
 public:
  KvWindow(TypedBuffer cache, CacheShape shape, std::vector<float> inverse_frequencies,
           std::int64_t max_units, cudaStream_t stream);

 private:
  void copy_rows(TypedBuffer rows, std::int64_t rows_capacity, std::int64_t tokens,
                 std::int64_t start) override;
  void move_rows(std::int64_t source, std::int64_t destination, std::int64_t count) override;

  const cudaStream_t stream_;
};

class OverlapDecoder : public duplexrt::OverlapDecoder {
 public:
  // `storage` must hold count_storage_floats(shape) floats.
  OverlapDecoder(OverlapShape shape, float* storage, cudaStream_t stream)
      : duplexrt::OverlapDecoder(shape, storage), stream_(stream) {}

 private:
  void copy_block(const float* source, std::int64_t source_stride, float* destination,
                  std::int64_t destination_stride, std::int64_t rows, std::int64_t width) const override;
  void crossfade(const float* tail, std::int64_t crossfade_count, const float* current, std::int64_t count,
                 float* out) const override;

  const cudaStream_t stream_;
};

}  // namespace duplexrt::cuda
