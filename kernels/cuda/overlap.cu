#include "kernels.h"
#include "launch.h"

namespace duplexrt::cuda {
namespace {

__global__ void crossfade_samples(const float* tail, std::int64_t crossfade_count, const float* current,
                                  std::int64_t count, float* out) {
  if (column_index() < count)
    out[column_index()] = crossfade_sample(tail, current, column_index(), crossfade_count);
}

}  // namespace

void OverlapDecoder::copy_block(const float* source, std::int64_t source_stride, float* destination,
                                std::int64_t destination_stride, std::int64_t rows,
                                std::int64_t width) const {
  launch_kernel(copy_strided<float>, rows, width, stream_, source, source_stride, destination,
                destination_stride, width);
}

void OverlapDecoder::crossfade(const float* tail, std::int64_t crossfade_count, const float* current,
                               std::int64_t count, float* out) const {
  launch_kernel(crossfade_samples, 1, count, stream_, tail, crossfade_count, current, count, out);
}

}  // namespace duplexrt::cuda
