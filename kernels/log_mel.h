// Whisper's log-mel features of 16 kHz audio.
#pragma once

#include <cstdint>
#include <vector>

#include "arithmetic.h"

namespace duplexrt {

struct MelTables {
  explicit MelTables(int mel_bins);

  Twiddles twiddles;
  std::vector<MelFilter> filters;
  std::vector<float> weights;
};

std::int64_t count_log_mel_frames(std::int64_t sample_count);

// `out` is [mel bins, count_log_mel_frames(sample_count)]. `tables` can be shared between threads.
void compute_log_mel(const MelTables& tables, const float* samples, std::int64_t sample_count, float* out,
                     float peak_level = NAN, float dynamic_range = kDefaultDynamicRange);

}  // namespace duplexrt
