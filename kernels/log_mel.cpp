#include "log_mel.h"

#include <algorithm>

#include "require.h"

namespace duplexrt {
namespace {

constexpr double kNyquistHz = 8000;
constexpr int kLaneCount = 8;  // one frame per SIMD lane, so no shuffles are needed
using Lanes = float __attribute__((vector_size(kLaneCount * sizeof(float))));

// Slaney's scale: linear up to 1 kHz, which is 15 mel, and logarithmic above.
const double kLogStep = std::log(6.4) / 27;
double mel_to_hz(double mel) { return mel < 15 ? mel * 1000 / 15 : 1000 * std::exp(kLogStep * (mel - 15)); }

// Writes the log power of up to kLaneCount frames.
DUPLEXRT_VECTORIZED void transform_frames(const MelTables& tables, const float* samples,
                                          std::int64_t sample_count, std::int64_t first_frame,
                                          std::int64_t frame_count, float* out) {
  Lanes frame[kFrameSamples] = {}, power[kSpectrumBins];
  Lanes real[kColumnBins * kRadix], imaginary[kColumnBins * kRadix];
  const int lanes = int(std::min<std::int64_t>(kLaneCount, frame_count - first_frame));
  for (int lane = 0; lane < lanes; ++lane) {
    for (int index = 0; index < kFrameSamples; ++index) {
      frame[index][lane] = samples[reflect_sample_index(first_frame + lane, index, sample_count)];
    }
  }
  for (int index = 0; index < kFrameSamples; ++index) frame[index] *= hann_window(tables.twiddles, index);
  for (int bin = 0; bin < kColumnBins; ++bin) {
    for (int column = 0; column < kRadix; ++column) {
      compute_column_bin(tables.twiddles, frame, column, bin, real, imaginary);
    }
  }
  for (int bin = 0; bin < kSpectrumBins; ++bin)
    compute_power_bin(tables.twiddles, real, imaginary, bin, power);
  for (const MelFilter& filter : tables.filters) {
    Lanes sum{};
    add_mel_power(filter, tables.weights.data(), power, sum);
    for (int lane = 0; lane < lanes; ++lane) out[first_frame + lane] = compute_log_power(sum[lane]);
    out += frame_count;
  }
}

}  // namespace

MelTables::MelTables(int mel_bins) {
  require(mel_bins > 0 && mel_bins < kSpectrumBins, "mel_bins must be between 1 and 200");
  for (int index = 0; index < kFrameSamples; ++index) {
    twiddles.cosine[index] = float(std::cos(2 * kPi * index / kFrameSamples));
    twiddles.sine[index] = float(std::sin(2 * kPi * index / kFrameSamples));
  }
  const double mel_step = (15 + std::log(kNyquistHz / 1000) / kLogStep) / (mel_bins + 1);
  for (int mel = 0; mel < mel_bins; ++mel) {
    const double low = mel_to_hz(mel * mel_step), center = mel_to_hz((mel + 1) * mel_step),
                 high = mel_to_hz((mel + 2) * mel_step);
    MelFilter filter{0, 0, int(weights.size())};
    for (int bin = 0; bin < kSpectrumBins; ++bin) {
      const double hz = bin * kNyquistHz / (kSpectrumBins - 1);
      const double height = std::min((hz - low) / (center - low), (high - hz) / (high - center));
      if (height <= 0) continue;
      if (filter.bin_count++ == 0) filter.first_bin = bin;
      weights.push_back(float(height * 2 / (high - low)));
    }
    filters.push_back(filter);
  }
}

std::int64_t count_log_mel_frames(std::int64_t sample_count) {
  require(sample_count > kFrameSamples / 2, "log-mel features need more than 200 samples");
  return sample_count / kHopSamples;
}

void compute_log_mel(const MelTables& tables, const float* samples, std::int64_t sample_count, float* out,
                     float peak_level, float dynamic_range) {
  const std::int64_t frame_count = count_log_mel_frames(sample_count);
  for (std::int64_t frame = 0; frame < frame_count; frame += kLaneCount) {
    transform_frames(tables, samples, sample_count, frame, frame_count, out);
  }
  float* const end = out + std::int64_t(tables.filters.size()) * frame_count;
  const float peak = *std::max_element(out, end);
  std::transform(out, end, out,
                 [=](float value) { return scale_log_power(value, peak, peak_level, dynamic_range); });
}

}  // namespace duplexrt
