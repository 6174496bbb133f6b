// Helpers for the C++ test programs.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>

// Unlike assert, this is active under NDEBUG.
#define CHECK(condition)                                                           \
  do {                                                                             \
    if (!(condition)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
      std::_Exit(1);                                                               \
    }                                                                              \
  } while (false)

using Count = std::int64_t;

// The standard distributions differ between libraries, and a seed must give the same sequence everywhere.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  // Both bounds are inclusive.
  Count next_int(Count low, Count high) {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return low + Count(state_ >> 33) % (high - low + 1);
  }

  float next_sample() { return float(next_int(-32768, 32768)) / 32768; }

 private:
  std::uint64_t state_;
};

// Returns a nonzero sample value that identifies `position`.
inline float get_marker_sample(Count position) { return float(position % 100003 + 1); }

inline void fill_marker_samples(Count position, float* out, Count count) {
  for (Count index = 0; index < count; ++index) out[index] = get_marker_sample(position + index);
}
