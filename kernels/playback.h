// The playback ring buffer. One thread writes and controls it; the audio thread pulls and never blocks.
#pragma once

#include "ring.h"

namespace duplexrt {

class Playback {
 public:
  Playback(std::int64_t capacity_samples, std::int64_t fade_samples)
      : ring_(capacity_samples), fade_samples_(fade_samples), gain_step_(fade_samples) {
    require(fade_samples > 0, "fade_samples must be positive");
  }

  std::int64_t write(const float* in, std::int64_t count) { return ring_.write(in, count); }

  // Fades out and keeps the read position.
  void pause() { is_paused_.store(true, std::memory_order_release); }
  void resume() { is_paused_.store(false, std::memory_order_release); }

  // Fades out and discards all samples written so far.
  void flush() { flush_to_.store(ring_.written_samples(), std::memory_order_release); }

  // While more audio is expected, missing samples count as an underrun.
  void expect_more(bool expected) { is_more_expected_.store(expected, std::memory_order_release); }

  // Fills all of `out`, padding with silence.
  void pull(float* out, std::int64_t count) {
    // This load order ensures that flush() followed by resume() never plays flushed audio.
    const bool is_paused = is_paused_.load(std::memory_order_acquire);
    const std::int64_t flush_to = flush_to_.load(std::memory_order_acquire);
    const bool is_more_expected = is_more_expected_.load(std::memory_order_acquire);
    std::int64_t filled = 0;
    if (const std::int64_t flushed = flush_to - ring_.read_samples(); flushed > 0) {
      filled = fade_out(out, std::min(count, flushed));
      if (gain_step_ == 0 || filled == flushed) {
        ring_.skip_to(flush_to);
        gain_step_ = 0;
      }
    }
    if (is_paused) {
      filled += fade_out(out + filled, count - filled);
      if (filled < count) gain_step_ = 0;
    } else {
      filled += fade_in(out + filled, count - filled);
      if (is_more_expected) underrun_samples_.fetch_add(count - filled, std::memory_order_relaxed);
    }
    played_samples_.fetch_add(filled, std::memory_order_relaxed);
    std::fill(out + filled, out + count, 0.0f);
  }

  std::int64_t written_samples() const { return ring_.written_samples(); }
  std::int64_t consumed_samples() const { return ring_.read_samples(); }  // played or flushed
  std::int64_t played_samples() const { return played_samples_.load(std::memory_order_relaxed); }
  std::int64_t underrun_samples() const { return underrun_samples_.load(std::memory_order_relaxed); }

 private:
  std::int64_t fade_out(float* out, std::int64_t count) {
    const std::int64_t transferred = ring_.read(out, std::min(count, gain_step_));
    for (std::int64_t index = 0; index < transferred; ++index)
      out[index] *= float(--gain_step_) / float(fade_samples_);
    return transferred;
  }

  std::int64_t fade_in(float* out, std::int64_t count) {
    const std::int64_t transferred = ring_.read(out, count);
    for (std::int64_t index = 0; index < transferred && gain_step_ < fade_samples_; ++index) {
      out[index] *= float(++gain_step_) / float(fade_samples_);
    }
    return transferred;
  }

  AudioRing ring_;
  const std::int64_t fade_samples_;
  alignas(kCacheLineBytes) std::atomic<std::int64_t> flush_to_{0};
  std::atomic<bool> is_paused_{false};
  std::atomic<bool> is_more_expected_{false};
  alignas(kCacheLineBytes) std::int64_t gain_step_;  // the gain is gain_step_ / fade_samples_
  std::atomic<std::int64_t> played_samples_{0};
  std::atomic<std::int64_t> underrun_samples_{0};
};

}  // namespace duplexrt
