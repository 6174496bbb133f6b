// Manages a KV cache in place as a pinned prefix, a sliding window of closed units, and an open tail.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "arithmetic.h"

namespace duplexrt {

// A cache is [layers, 2, heads, capacity, head_size]: keys, then values.
struct CacheShape {
  std::int64_t layers, heads, capacity, head_size;
};

// A non-owning pointer to float or Half elements.
struct TypedBuffer {
  TypedBuffer(float* floats) : data(floats), is_half(false) {}
  TypedBuffer(Half* halves) : data(halves), is_half(true) {}
  TypedBuffer(void* address, bool half) : data(address), is_half(half) {}

  template <class Function>
  void visit(Function function) const {
    if (is_half) {
      function(static_cast<Half*>(data));
    } else {
      function(static_cast<float*>(data));
    }
  }
  std::int64_t element_bytes() const { return is_half ? sizeof(Half) : sizeof(float); }

  void* data;
  bool is_half;
};

class KvWindow {
 public:
  KvWindow(TypedBuffer cache, CacheShape shape, std::vector<float> inverse_frequencies,
           std::int64_t max_units);
  virtual ~KvWindow() = default;

  // Copies the first `tokens` rows of another cache to `start`, for graphs that cannot write in place.
  void write(TypedBuffer rows, CacheShape shape, std::int64_t tokens, std::int64_t start);
  // Adds `tokens` rows that a graph has written after length().
  void advance(std::int64_t tokens);
  // Truncates the open tail so that the cache has `length` rows.
  void rollback(std::int64_t length);
  // Makes all current rows the prefix, which is never evicted.
  void pin_prefix();
  // Makes the open tail a unit, which is the granularity of eviction.
  void close_unit();
  // Discards the open tail, and reopens the last unit unless it has been evicted.
  void reopen_unit();
  // Evicts the oldest units until `tokens` more rows fit and at most max_units remain. Returns the number of
  // evicted rows.
  std::int64_t evict_to_fit(std::int64_t tokens);
  // Replaces `removed` prefix rows with `inserted` rows that the caller must write. Later rows shift.
  void splice(std::int64_t start, std::int64_t removed, std::int64_t inserted);
  // Discards all rows except the prefix.
  void clear();

  std::int64_t length() const { return length_; }
  std::int64_t pinned_length() const { return pinned_length_; }
  std::int64_t closed_length() const { return closed_length_; }
  std::int64_t unit_count() const { return std::int64_t(unit_lengths_.size()); }
  std::int64_t capacity() const { return shape_.capacity; }

 protected:
  // Only these two methods access the cache, so a subclass can keep it in device memory.
  virtual void copy_rows(TypedBuffer rows, std::int64_t rows_capacity, std::int64_t tokens,
                         std::int64_t start);
  virtual void move_rows(std::int64_t source, std::int64_t destination, std::int64_t count);

  std::int64_t plane_count() const { return shape_.layers * 2 * shape_.heads; }

  const TypedBuffer cache_;
  const CacheShape shape_;
  std::vector<float> cosines_, sines_;

 private:
  void shift_rows(std::int64_t source, std::int64_t destination);

  const std::vector<float> inverse_frequencies_;
  const std::int64_t max_units_;
  std::deque<std::int64_t> unit_lengths_;
  std::int64_t pinned_length_ = 0, closed_length_ = 0, length_ = 0;
};

}  // namespace duplexrt
