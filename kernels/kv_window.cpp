#include "kv_window.h"

#include <algorithm>
#include <cstring>

#include "require.h"

namespace duplexrt {
namespace {

template <class Element>
DUPLEXRT_VECTORIZED void move_keys(const Element* source, Element* destination, std::int64_t rows,
                                   int half_head_size, const float* cosines, const float* sines) {
  for (std::int64_t step = 0; step < rows; ++step) {
    const std::int64_t row = (destination < source ? step : rows - 1 - step) * 2 * half_head_size;
    for (int pair = 0; pair < half_head_size; ++pair)
      rotate_back(source + row + pair, destination + row + pair, half_head_size, cosines[pair], sines[pair]);
  }
}

}  // namespace

KvWindow::KvWindow(TypedBuffer cache, CacheShape shape, std::vector<float> inverse_frequencies,
                   std::int64_t max_units)
    : cache_(cache),
      shape_(shape),
      cosines_(inverse_frequencies.size()),
      sines_(inverse_frequencies.size()),
      inverse_frequencies_(std::move(inverse_frequencies)),
      max_units_(max_units) {
  require(std::int64_t(inverse_frequencies_.size()) * 2 == shape.head_size,
          "there must be one inverse frequency for each pair of head_size");
  require(max_units > 0, "max_units must be positive");
}

void KvWindow::write(TypedBuffer rows, CacheShape shape, std::int64_t tokens, std::int64_t start) {
  require(rows.is_half == cache_.is_half && shape.layers == shape_.layers && shape.heads == shape_.heads &&
              shape.head_size == shape_.head_size,
          "rows must match the cache's dtype, head_size, layers and heads");
  require(tokens >= 0 && tokens <= shape.capacity, "tokens must be between 0 and the row count of rows");
  require(start >= 0 && tokens <= shape_.capacity - start,
          "start and tokens must fit within the cache capacity");
  if (tokens > 0) copy_rows(rows, shape.capacity, tokens, start);
}

void KvWindow::advance(std::int64_t tokens) {
  require(tokens >= 0 && tokens <= shape_.capacity - length_, "tokens must fit within the cache capacity");
  length_ += tokens;
}

void KvWindow::rollback(std::int64_t length) {
  require(length >= closed_length_ && length <= length_, "only the open tail can be rolled back");
  length_ = length;
}

void KvWindow::pin_prefix() {
  unit_lengths_.clear();
  pinned_length_ = closed_length_ = length_;
}

void KvWindow::close_unit() {
  if (length_ > closed_length_) unit_lengths_.push_back(length_ - closed_length_);
  closed_length_ = length_;
}

void KvWindow::reopen_unit() {
  length_ = closed_length_;
  if (unit_lengths_.empty()) return;
  closed_length_ -= unit_lengths_.back();
  unit_lengths_.pop_back();
}

std::int64_t KvWindow::evict_to_fit(std::int64_t tokens) {
  require(tokens >= 0 && tokens <= shape_.capacity - pinned_length_ - (length_ - closed_length_),
          "tokens, the prefix and the open tail must fit within the cache capacity");
  std::int64_t evicted_rows = 0;
  while (length_ - evicted_rows + tokens > shape_.capacity || unit_count() > max_units_) {
    evicted_rows += unit_lengths_.front();
    unit_lengths_.pop_front();
  }
  shift_rows(pinned_length_ + evicted_rows, pinned_length_);
  return evicted_rows;
}

void KvWindow::splice(std::int64_t start, std::int64_t removed, std::int64_t inserted) {
  require(start >= 0 && removed >= 0 && removed <= pinned_length_ - start && inserted >= 0,
          "only the prefix can be spliced");
  evict_to_fit(std::max<std::int64_t>(inserted - removed, 0));
  shift_rows(start + removed, start + inserted);
  pinned_length_ += inserted - removed;
}

void KvWindow::clear() {
  unit_lengths_.clear();
  length_ = closed_length_ = pinned_length_;
}

// Moved keys are re-rotated to their new RoPE positions, so positions never exceed the capacity.
void KvWindow::shift_rows(std::int64_t source, std::int64_t destination) {
  if (source == destination) return;
  for (std::size_t index = 0; index < inverse_frequencies_.size(); ++index) {
    const double angle = double(source - destination) * inverse_frequencies_[index];
    cosines_[index] = float(std::cos(angle));
    sines_[index] = float(std::sin(angle));
  }
  if (length_ > source) move_rows(source, destination, length_ - source);
  length_ += destination - source;
  closed_length_ += destination - source;
}

void KvWindow::copy_rows(TypedBuffer rows, std::int64_t rows_capacity, std::int64_t tokens,
                         std::int64_t start) {
  const std::int64_t row_bytes = shape_.head_size * cache_.element_bytes();
  for (std::int64_t plane = 0; plane < plane_count(); ++plane) {
    std::memmove(static_cast<char*>(cache_.data) + (plane * shape_.capacity + start) * row_bytes,
                 static_cast<char*>(rows.data) + plane * rows_capacity * row_bytes, tokens * row_bytes);
  }
}

void KvWindow::move_rows(std::int64_t source, std::int64_t destination, std::int64_t count) {
  const std::int64_t head_size = shape_.head_size;
  cache_.visit([&](auto* cache) {
    for (std::int64_t plane = 0; plane < plane_count(); ++plane, cache += shape_.capacity * head_size) {
      if (plane / shape_.heads % 2 == 0) {
        move_keys(cache + source * head_size, cache + destination * head_size, count, int(head_size / 2),
                  cosines_.data(), sines_.data());
      } else {
        std::memmove(cache + destination * head_size, cache + source * head_size,
                     count * head_size * sizeof *cache);
      }
    }
  });
}

}  // namespace duplexrt
