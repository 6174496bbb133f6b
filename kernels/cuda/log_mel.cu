#include "kernels.h"
#include "launch.h"

namespace duplexrt::cuda {
namespace {

static_assert(kColumnBins * kRadix <= kBlockThreads && kSpectrumBins <= kBlockThreads);

template <class Element>
DeviceMemory<Element> copy_to_device(const Element* elements, std::size_t count, cudaStream_t stream) {
  void* data = nullptr;
  check_cuda(cudaMalloc(&data, count * sizeof(Element)));
  DeviceMemory<Element> memory(static_cast<Element*>(data));
  check_cuda(cudaMemcpyAsync(data, elements, count * sizeof(Element), cudaMemcpyHostToDevice, stream));
  check_cuda(cudaStreamSynchronize(stream));
  return memory;
}

// One block for each frame, and one thread for each bin of each pass.
__global__ void transform_frames(const Twiddles* tables, const MelFilter* filters, const float* weights,
                                 int mel_bins, const float* samples, std::int64_t sample_count, float* out,
                                 int* peak_bits) {
  __shared__ Twiddles twiddles;
  __shared__ float frame[kFrameSamples], power[kSpectrumBins];
  __shared__ float real[kColumnBins * kRadix], imaginary[kColumnBins * kRadix];
  __shared__ int frame_peak_bits;
  const int thread = column_index();
  if (thread == 0) frame_peak_bits = 0;
  for (int index = thread; index < kFrameSamples; index += kBlockThreads) {
    twiddles.cosine[index] = tables->cosine[index];
    twiddles.sine[index] = tables->sine[index];
    frame[index] =
        samples[reflect_sample_index(blockIdx.x, index, sample_count)] * hann_window(*tables, index);
  }
  __syncthreads();
  if (thread < kColumnBins * kRadix)
    compute_column_bin(twiddles, frame, thread % kRadix, thread / kRadix, real, imaginary);
  __syncthreads();
  if (thread < kSpectrumBins) compute_power_bin(twiddles, real, imaginary, thread, power);
  __syncthreads();
  if (thread < mel_bins) {
    float sum = 0;
    add_mel_power(filters[thread], weights, power, sum);
    out[std::int64_t(thread) * gridDim.x + blockIdx.x] = compute_log_power(sum);
    atomicMax(&frame_peak_bits, __float_as_int(sum));  // non-negative floats sort like their bit patterns
  }
  __syncthreads();
  if (thread == 0) atomicMax(peak_bits, frame_peak_bits);
}

__global__ void scale_features(float* out, std::int64_t frame_count, const int* peak_bits, float peak_level) {
  if (column_index() >= frame_count) return;
  float& value = out[blockIdx.x * frame_count + column_index()];
  value = scale_log_power(value, compute_log_power(__int_as_float(*peak_bits)), peak_level);
}

}  // namespace

LogMel::LogMel(int mel_bins, cudaStream_t stream) : mel_bins_(mel_bins), stream_(stream) {
  const MelTables tables(mel_bins);
  const int zero = 0;
  twiddles_ = copy_to_device(&tables.twiddles, 1, stream);
  filters_ = copy_to_device(tables.filters.data(), tables.filters.size(), stream);
  weights_ = copy_to_device(tables.weights.data(), tables.weights.size(), stream);
  peak_bits_ = copy_to_device(&zero, 1, stream);
}

void LogMel::compute(const float* samples, std::int64_t sample_count, float* out, float peak_level) {
  const std::int64_t frame_count = count_log_mel_frames(sample_count);
  check_cuda(cudaMemsetAsync(peak_bits_.get(), 0, sizeof(int), stream_));
  launch_kernel(transform_frames, frame_count, kBlockThreads, stream_, twiddles_.get(), filters_.get(),
                weights_.get(), mel_bins_, samples, sample_count, out, peak_bits_.get());
  launch_kernel(scale_features, mel_bins_, frame_count, stream_, out, frame_count, peak_bits_.get(),
                peak_level);
}

}  // namespace duplexrt::cuda
