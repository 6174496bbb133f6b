// Interleaves a unit's text, control and media embeddings into one input sequence.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arithmetic.h"
#include "require.h"

namespace duplexrt {

// The placeholder ID for the next row of media (audio or vision) embeddings.
inline constexpr std::int64_t kMediaId = -1;

inline void validate_ids(const std::int64_t* ids, std::int64_t count, std::int64_t table_rows,
                         std::int64_t media_rows) {
  require<std::out_of_range>(
      std::all_of(ids, ids + count, [=](std::int64_t id) { return id >= kMediaId && id < table_rows; }),
      "ids has a value outside the table");
  require(std::count(ids, ids + count, kMediaId) == media_rows,
          "there must be one media row for each MEDIA_ID");
}

// Every row has `width` elements. `ids` must have passed validate_ids.
template <class Element>
void flatten(const Element* table, const std::int64_t* ids, std::int64_t count, const float* media,
             std::int64_t width, float* out) {
  for (std::int64_t index = 0; index < count; ++index, out += width) {
    if (ids[index] == kMediaId) {
      std::copy_n(media, width, out);
      media += width;
    } else {
      const Element* row = table + ids[index] * width;
      std::transform(row, row + width, out, [](Element value) { return to_float(value); });
    }
  }
}

}  // namespace duplexrt
