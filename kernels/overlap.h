// Streaming for a decoder that needs context: builds overlapping windows of frames and crossfades the
// outputs.
#pragma once

#include <cstdint>
#include <vector>

namespace duplexrt {

struct OverlapShape {
  std::int64_t channels, hop_samples, left_frames, right_frames, crossfade_samples, capacity_frames;
};

class OverlapDecoder {
 public:
  explicit OverlapDecoder(OverlapShape shape) : OverlapDecoder(shape, nullptr) {}
  OverlapDecoder(const OverlapDecoder&) = delete;
  virtual ~OverlapDecoder() = default;

  static std::int64_t count_storage_floats(OverlapShape shape);

  // `frames` is [channels, count].
  void push(const float* frames, std::int64_t count);
  // Marks the end of input, so the last window needs no right context.
  void finish() { is_finished_ = true; }
  void reset();

  // Selects the next window of up to `new_frames` plus context. Returns its width, or 0 if none is
  // ready.
  [[nodiscard]] std::int64_t plan_window(std::int64_t new_frames);
  // `out` is [channels, the planned width].
  void gather_window(float* out) const;
  std::int64_t planned_samples() const { return planned_frames_ * shape_.hop_samples; }
  // Takes the decoder's output for the planned window, and writes planned_samples() of clipped audio.
  void emit(const float* decoded, std::int64_t decoded_count, float* out);

  std::int64_t channels() const { return shape_.channels; }

 protected:
  // A subclass can keep the storage in device memory, because only the two virtual methods access it.
  OverlapDecoder(OverlapShape shape, float* storage);
  virtual void copy_block(const float* source, std::int64_t source_stride, float* destination,
                          std::int64_t destination_stride, std::int64_t rows, std::int64_t width) const;
  virtual void crossfade(const float* tail, std::int64_t crossfade_count, const float* current,
                         std::int64_t count, float* out) const;

 private:
  std::int64_t window_start() const;

  const OverlapShape shape_;
  std::vector<float> owned_storage_;
  float* frames_;  // [channels, capacity_frames], a ring buffer
  float* tail_;    // the previous window's output for its right context
  std::int64_t pushed_frames_ = 0, emitted_frames_ = 0, planned_frames_ = 0, window_end_ = 0, tail_count_ = 0;
  bool is_finished_ = false;
};

}  // namespace duplexrt
