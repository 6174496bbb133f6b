#include "overlap.h"

#include <algorithm>

#include "arithmetic.h"
#include "require.h"

namespace duplexrt {

std::int64_t OverlapDecoder::count_storage_floats(OverlapShape shape) {
  require(shape.channels > 0 && shape.hop_samples > 0, "channels and hop_samples must be positive");
  require(shape.left_frames >= 0 && shape.right_frames >= 0,
          "left_frames and right_frames cannot be negative");
  require(shape.capacity_frames > shape.left_frames &&
              shape.capacity_frames - shape.left_frames > shape.right_frames,
          "capacity_frames must exceed left_frames + right_frames");
  require(std::max(shape.channels, shape.hop_samples) <= INT64_MAX / 2 / shape.capacity_frames,
          "capacity_frames times channels or hop_samples is too large");
  require(shape.crossfade_samples >= 0 && shape.crossfade_samples <= shape.hop_samples * shape.right_frames,
          "crossfade_samples must be between 0 and hop_samples * right_frames");
  return shape.channels * shape.capacity_frames + shape.crossfade_samples;
}

OverlapDecoder::OverlapDecoder(OverlapShape shape, float* storage) : shape_(shape) {
  const std::int64_t float_count = count_storage_floats(shape);
  if (!storage) owned_storage_.resize(float_count);
  frames_ = storage ? storage : owned_storage_.data();
  tail_ = frames_ + float_count - shape.crossfade_samples;
}

void OverlapDecoder::push(const float* frames, std::int64_t count) {
  require(!is_finished_, "frames were pushed after finish");
  const std::int64_t capacity = shape_.capacity_frames;
  require(pushed_frames_ - window_start() + count <= capacity,
          "the buffered frames would exceed capacity_frames; decode a window first");
  const std::int64_t offset = pushed_frames_ % capacity, head_count = std::min(count, capacity - offset);
  copy_block(frames, count, frames_ + offset, capacity, shape_.channels, head_count);
  copy_block(frames + head_count, count, frames_, capacity, shape_.channels, count - head_count);
  pushed_frames_ += count;
}

void OverlapDecoder::reset() {
  pushed_frames_ = emitted_frames_ = planned_frames_ = window_end_ = tail_count_ = 0;
  is_finished_ = false;
}

std::int64_t OverlapDecoder::plan_window(std::int64_t new_frames) {
  require(new_frames > 0, "new_frames must be positive");
  const std::int64_t pending_frames = pushed_frames_ - emitted_frames_;
  planned_frames_ = is_finished_ || pending_frames - shape_.right_frames >= new_frames
                        ? std::min(new_frames, pending_frames)
                        : 0;
  window_end_ = std::min(emitted_frames_ + planned_frames_ + shape_.right_frames, pushed_frames_);
  return planned_frames_ > 0 ? window_end_ - window_start() : 0;
}

void OverlapDecoder::gather_window(float* out) const {
  const std::int64_t capacity = shape_.capacity_frames, width = window_end_ - window_start();
  const std::int64_t offset = window_start() % capacity, head_count = std::min(width, capacity - offset);
  copy_block(frames_ + offset, capacity, out, width, shape_.channels, head_count);
  copy_block(frames_, capacity, out + head_count, width, shape_.channels, width - head_count);
}

void OverlapDecoder::emit(const float* decoded, std::int64_t decoded_count, float* out) {
  require(planned_frames_ > 0, "emit needs a window from next_window");
  require(decoded_count == (window_end_ - window_start()) * shape_.hop_samples,
          "decoded must have hop_samples for each frame of the window");
  const float* const current = decoded + (emitted_frames_ - window_start()) * shape_.hop_samples;
  const std::int64_t count = planned_samples();
  crossfade(tail_, std::min(tail_count_, count), current, count, out);
  tail_count_ = std::min<std::int64_t>(shape_.crossfade_samples, decoded + decoded_count - (current + count));
  copy_block(current + count, 0, tail_, 0, 1, tail_count_);
  emitted_frames_ += planned_frames_;
  planned_frames_ = 0;
}

void OverlapDecoder::copy_block(const float* source, std::int64_t source_stride, float* destination,
                                std::int64_t destination_stride, std::int64_t rows,
                                std::int64_t width) const {
  for (std::int64_t row = 0; row < rows; ++row)
    std::copy_n(source + row * source_stride, width, destination + row * destination_stride);
}

void OverlapDecoder::crossfade(const float* tail, std::int64_t crossfade_count, const float* current,
                               std::int64_t count, float* out) const {
  for (std::int64_t index = 0; index < count; ++index)
    out[index] = crossfade_sample(tail, current, index, crossfade_count);
}

std::int64_t OverlapDecoder::window_start() const {
  return std::max<std::int64_t>(emitted_frames_ - shape_.left_frames, 0);
}

}  // namespace duplexrt
