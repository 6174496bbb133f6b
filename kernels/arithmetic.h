// Per-element arithmetic that the CPU and CUDA kernels share.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__CUDACC__)
#define DUPLEXRT_INLINE __host__ __device__ __forceinline__
#else
#define DUPLEXRT_INLINE inline __attribute__((always_inline))
#endif

// Wheels must run on any x86-64 CPU, so FMA code is selected at load time. AArch64 always has NEON.
#if defined(__x86_64__) && !defined(__CUDACC__)
#define DUPLEXRT_VECTORIZED __attribute__((target_clones("fma", "default")))
#else
#define DUPLEXRT_VECTORIZED
#endif

namespace duplexrt {

inline constexpr double kPi = 3.14159265358979323846;

struct Half {
  std::uint16_t bits;
};

DUPLEXRT_INLINE float to_float(float value) { return value; }

DUPLEXRT_INLINE float to_float(Half value) {
  const std::uint32_t magnitude = std::uint32_t(value.bits & 0x7fff) << 13;
  float scaled;
  std::memcpy(&scaled, &magnitude, sizeof scaled);
  scaled *= 0x1p112f;  // rebiases the exponent and normalizes subnormals
  std::uint32_t bits;
  std::memcpy(&bits, &scaled, sizeof bits);
  bits |= magnitude >= 0x0f800000 ? 0x7f800000 : 0;  // infinity and NaN
  bits |= std::uint32_t(value.bits & 0x8000) << 16;
  std::memcpy(&scaled, &bits, sizeof scaled);
  return scaled;
}

DUPLEXRT_INLINE void store(float value, float& out) { out = value; }

// Rounds to nearest, ties to even.
DUPLEXRT_INLINE void store(float value, Half& out) {
  const float absolute = fabsf(value);
  const float aligned = absolute + 0.5f;  // one ULP of this is one float16 subnormal step
  std::uint32_t bits, magnitude, subnormal;
  std::memcpy(&bits, &value, sizeof bits);
  std::memcpy(&magnitude, &absolute, sizeof magnitude);
  std::memcpy(&subnormal, &aligned, sizeof subnormal);
  const std::uint32_t rounded = magnitude > 0x7f800000    ? 0x7e00
                                : magnitude >= 0x47800000 ? 0x7c00
                                : magnitude < 0x38800000
                                    ? subnormal - 0x3f000000
                                    : (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  out.bits = std::uint16_t(rounded | (bits >> 16 & 0x8000));
}

// Copies one pair of a half-split RoPE key, rotating it by the negative of the given angle.
template <class Element>
DUPLEXRT_INLINE void rotate_back(const Element* source, Element* destination, int half_head_size,
                                 float cosine, float sine) {
  const float first = to_float(source[0]), second = to_float(source[half_head_size]);
  store(first * cosine + second * sine, destination[0]);
  store(second * cosine - first * sine, destination[half_head_size]);
}

DUPLEXRT_INLINE float clip_sample(float sample) {
  return sample > 1.0f ? 1.0f : sample < -1.0f ? -1.0f : sample == sample ? sample : 0.0f;
}

DUPLEXRT_INLINE float hamming_window(std::int64_t index, std::int64_t length) {
  const float angle = float(kPi) * (float(2 * index) / float(length - 1) - 1.0f);
#ifdef __CUDA_ARCH__
  return 0.54f + 0.46f * __cosf(angle);  // accurate in [-pi, pi], and uses no local memory
#else
  return 0.54f + 0.46f * cosf(angle);
#endif
}

// Returns one clipped output sample. The first `crossfade_count` samples of `current` are mixed with the
// previous window's `tail`, weighted by the two halves of a Hamming window as in token2wav.
DUPLEXRT_INLINE float crossfade_sample(const float* tail, const float* current, std::int64_t index,
                                       std::int64_t crossfade_count) {
  if (index >= crossfade_count) return clip_sample(current[index]);
  return clip_sample(current[index] * hamming_window(index, 2 * crossfade_count) +
                     tail[index] * hamming_window(index + crossfade_count, 2 * crossfade_count));
}

// Whisper's features: a 400-point DFT every 160 samples, factored as 20 x 20.
inline constexpr int kRadix = 20;
inline constexpr int kFrameSamples = kRadix * kRadix;
inline constexpr int kHopSamples = 160;
inline constexpr int kSpectrumBins = kFrameSamples / 2 + 1;
inline constexpr int kColumnBins = kRadix / 2 + 1;

struct Twiddles {
  float cosine[kFrameSamples];
  float sine[kFrameSamples];
};

// Returns the signal position of sample `index` of `frame`, with reflection padding at both ends.
DUPLEXRT_INLINE std::int64_t reflect_sample_index(std::int64_t frame, int index, std::int64_t length) {
  const std::int64_t position = frame * kHopSamples + index - kFrameSamples / 2;
  return position < 0 ? -position : position >= length ? 2 * (length - 1) - position : position;
}

DUPLEXRT_INLINE float hann_window(const Twiddles& twiddles, int index) {
  return 0.5f - 0.5f * twiddles.cosine[index];
}

// First pass: one bin of the DFT over every 20th sample. `Lanes` is a float, or a vector of frames.
template <class Lanes>
DUPLEXRT_INLINE void compute_column_bin(const Twiddles& twiddles, const Lanes* frame, int column, int bin,
                                        Lanes* real, Lanes* imaginary) {
  Lanes sum_real{}, sum_imaginary{};
  for (int row = 0, angle = 0; row < kRadix; ++row) {
    sum_real += frame[row * kRadix + column] * twiddles.cosine[angle];
    sum_imaginary -= frame[row * kRadix + column] * twiddles.sine[angle];
    angle += bin * kRadix;
    angle -= angle >= kFrameSamples ? kFrameSamples : 0;
  }
  real[bin * kRadix + column] = sum_real;
  imaginary[bin * kRadix + column] = sum_imaginary;
}

// Second pass: the power in one bin of the 400-point DFT.
template <class Lanes>
DUPLEXRT_INLINE void compute_power_bin(const Twiddles& twiddles, const Lanes* real, const Lanes* imaginary,
                                       int bin, Lanes* power) {
  // The spectrum of a real signal is conjugate-symmetric, so the first pass computes only its lower half.
  const int source_bin = bin % kRadix < kColumnBins ? bin : kFrameSamples - bin;
  const int row = source_bin % kRadix * kRadix;
  Lanes real_cosine{}, real_sine{}, imaginary_cosine{}, imaginary_sine{};
  for (int column = 0, angle = 0; column < kRadix; ++column) {
    real_cosine += real[row + column] * twiddles.cosine[angle];
    real_sine += real[row + column] * twiddles.sine[angle];
    imaginary_cosine += imaginary[row + column] * twiddles.cosine[angle];
    imaginary_sine += imaginary[row + column] * twiddles.sine[angle];
    angle += source_bin;
    angle -= angle >= kFrameSamples ? kFrameSamples : 0;
  }
  const Lanes sum_real = real_cosine + imaginary_sine, sum_imaginary = imaginary_cosine - real_sine;
  power[bin] = sum_real * sum_real + sum_imaginary * sum_imaginary;
}

struct MelFilter {
  int first_bin;
  int bin_count;
  int first_weight;
};

template <class Lanes>
DUPLEXRT_INLINE void add_mel_power(const MelFilter& filter, const float* weights, const Lanes* power,
                                   Lanes& sum) {
  for (int index = 0; index < filter.bin_count; ++index) {
    sum += power[filter.first_bin + index] * weights[filter.first_weight + index];
  }
}

DUPLEXRT_INLINE float compute_log_power(float power) { return log10f(power > 1e-10f ? power : 1e-10f); }

inline constexpr float kDefaultDynamicRange = 8;  // 80 dB

// Clamps `value` to within `dynamic_range` of `peak` and scales it to about [-1, 1]. Unless `level` is NaN,
// the result is offset so that `peak` maps to `level`.
DUPLEXRT_INLINE float scale_log_power(float value, float peak, float level,
                                      float dynamic_range = kDefaultDynamicRange) {
  const float below_peak = value > peak - dynamic_range ? value - peak : -dynamic_range;
  return below_peak * 0.25f + (level == level ? level : (peak + 4.0f) * 0.25f);
}

}  // namespace duplexrt
