// Audio ring buffers. Positions count samples since the start and never wrap.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "require.h"

namespace duplexrt {

inline constexpr int kCacheLineBytes = 64;
static_assert(std::atomic<std::int64_t>::is_always_lock_free);

class CircularSamples {
 public:
  explicit CircularSamples(std::int64_t capacity) {
    require(capacity > 0, "capacity_samples must be positive");
    samples_.resize(capacity);
  }

  std::int64_t capacity() const { return std::int64_t(samples_.size()); }

  void store(std::int64_t position, const float* in, std::int64_t count) {
    const std::int64_t offset = position % capacity(), head_count = std::min(count, capacity() - offset);
    std::copy_n(in, head_count, samples_.data() + offset);
    std::copy_n(in + head_count, count - head_count, samples_.data());
  }

  void load(std::int64_t position, float* out, std::int64_t count) const {
    const std::int64_t offset = position % capacity(), head_count = std::min(count, capacity() - offset);
    std::copy_n(samples_.data() + offset, head_count, out);
    std::copy_n(samples_.data(), count - head_count, out + head_count);
  }

 private:
  std::vector<float> samples_;
};

// Lock-free, for one producer and one consumer. Samples that do not fit are dropped and counted.
class AudioRing {
 public:
  explicit AudioRing(std::int64_t capacity_samples) : samples_(capacity_samples) {}

  std::int64_t write(const float* in, std::int64_t count) {
    const std::int64_t written = written_.load(std::memory_order_relaxed);
    const std::int64_t transferred = std::min(count, samples_.capacity() - (written - read_samples()));
    samples_.store(written, in, transferred);
    written_.store(written + transferred, std::memory_order_release);
    dropped_.fetch_add(count - transferred, std::memory_order_relaxed);
    return transferred;
  }

  [[nodiscard]] std::int64_t read(float* out, std::int64_t count) {
    const std::int64_t position = read_.load(std::memory_order_relaxed);
    const std::int64_t transferred = std::min(count, written_samples() - position);
    samples_.load(position, out, transferred);
    read_.store(position + transferred, std::memory_order_release);
    return transferred;
  }

  // Consumer only. `position` must be between read_samples() and written_samples().
  void skip_to(std::int64_t position) { read_.store(position, std::memory_order_release); }

  std::int64_t written_samples() const { return written_.load(std::memory_order_acquire); }
  std::int64_t read_samples() const { return read_.load(std::memory_order_acquire); }
  std::int64_t dropped_samples() const { return dropped_.load(std::memory_order_relaxed); }

  std::int64_t available_samples() const {
    const std::int64_t position = read_samples();  // loaded first, so the difference is never negative
    return written_samples() - position;
  }

 private:
  CircularSamples samples_;
  alignas(kCacheLineBytes) std::atomic<std::int64_t> written_{0};
  std::atomic<std::int64_t> dropped_{0};
  alignas(kCacheLineBytes) std::atomic<std::int64_t> read_{0};
};

// The most recent samples of a stream, with random access to windows. It is not thread-safe.
class AudioHistory {
 public:
  explicit AudioHistory(std::int64_t capacity_samples) : samples_(capacity_samples) {}

  void append(const float* in, std::int64_t count) {
    const std::int64_t skipped = std::max<std::int64_t>(count - samples_.capacity(), 0);
    samples_.store(end_ + skipped, in + skipped, count - skipped);
    end_ += count;
  }

  // Negative positions read as silence.
  void read_window(std::int64_t start, float* out, std::int64_t count) const {
    require<std::out_of_range>(start <= end_ - count, "the window ends after the newest sample");
    const std::int64_t padding_count = start <= -count ? count : std::max<std::int64_t>(-start, 0);
    std::fill_n(out, padding_count, 0.0f);
    if (padding_count == count) return;
    require<std::out_of_range>(start + padding_count >= end_ - samples_.capacity(),
                               "the window has been overwritten");
    samples_.load(start + padding_count, out + padding_count, count - padding_count);
  }

  std::int64_t end_sample() const { return end_; }

 private:
  CircularSamples samples_;
  std::int64_t end_ = 0;
};

}  // namespace duplexrt
