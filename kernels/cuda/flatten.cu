#include <algorithm>
#include <type_traits>

#include "flatten.h"
#include "kernels.h"
#include "launch.h"

namespace duplexrt::cuda {
namespace {

// Small tables are passed as kernel parameters, which avoids a copy and a device buffer.
constexpr int kLaunchRows = 256;
constexpr int kMaxPairs = 128;

struct SourceRows {
  int rows[kLaunchRows];  // a table row index, or the bitwise complement of a media row index
};

struct RopeRotation {
  float cosines[kMaxPairs], sines[kMaxPairs];
};

template <class Element>
__global__ void gather_embeddings(const __grid_constant__ SourceRows sources, const Element* table,
                                  const float* media, std::int64_t width, float* out) {
  if (column_index() >= width) return;
  const int row = sources.rows[blockIdx.x];
  out[blockIdx.x * width + column_index()] =
      row < 0 ? media[~row * width + column_index()] : to_float(table[row * width + column_index()]);
}

// The shift is in place. Each thread moves one pair through rows that are `rows` apart, so no two threads
// access the same element. `window` is the first destination row, and `stride` is the signed row offset.
template <class Element>
__global__ void shift_cache_rows(const __grid_constant__ RopeRotation rotation, Element* window,
                                 CacheShape shape, int stride, int rows, int row_count) {
  const int row_size = int(shape.head_size), half_head_size = row_size / 2,
            pair = column_index() % half_head_size, first_row = column_index() / half_head_size;
  if (first_row >= rows) return;
  const bool is_key_plane = blockIdx.x / unsigned(shape.heads) % 2 == 0;
  const float cosine = rotation.cosines[pair], sine = rotation.sines[pair];
  Element* destination = window + blockIdx.x * shape.capacity * row_size + first_row * stride + pair;
  for (int row = first_row; row < row_count; row += rows, destination += rows * stride) {
    const Element* source = destination + rows * stride;
    if (is_key_plane) {
      rotate_back(source, destination, half_head_size, cosine, sine);
    } else {
      destination[0] = source[0];
      destination[half_head_size] = source[half_head_size];
    }
  }
}

}  // namespace

void flatten(TypedBuffer table, const std::int64_t* ids, std::int64_t count, const float* media,
             std::int64_t width, float* out, cudaStream_t stream) {
  int media_row = 0;
  for (std::int64_t start = 0; start < count; start += kLaunchRows) {
    const std::int64_t rows = std::min<std::int64_t>(kLaunchRows, count - start);
    SourceRows sources{};
    for (std::int64_t row = 0; row < rows; ++row) {
      sources.rows[row] = ids[start + row] == kMediaId ? ~media_row++ : int(ids[start + row]);
    }
    table.visit([&](auto* data) {
      launch_kernel(gather_embeddings<std::remove_pointer_t<decltype(data)>>, rows, width, stream, sources,
                    data, media, width, out + start * width);
    });
  }
}

KvWindow::KvWindow(TypedBuffer cache, CacheShape shape, std::vector<float> inverse_frequencies,
                   std::int64_t max_units, cudaStream_t stream)
    : duplexrt::KvWindow(cache, shape, std::move(inverse_frequencies), max_units), stream_(stream) {
  require(shape.head_size <= 2 * kMaxPairs, "head_size can be at most 256 on a GPU");
}

void KvWindow::copy_rows(TypedBuffer rows, std::int64_t rows_capacity, std::int64_t tokens,
                         std::int64_t start) {
  const std::int64_t row_size = shape_.head_size;
  cache_.visit([&](auto* cache) {
    using Element = std::remove_pointer_t<decltype(cache)>;
    launch_kernel(copy_strided<Element>, plane_count(), tokens * row_size, stream_,
                  static_cast<Element*>(rows.data), rows_capacity * row_size, cache + start * row_size,
                  shape_.capacity * row_size, tokens * row_size);
  });
}

void KvWindow::move_rows(std::int64_t source, std::int64_t destination, std::int64_t count) {
  const bool is_toward_start = destination < source;
  const std::int64_t rows = is_toward_start ? source - destination : destination - source,
                     row_size = shape_.head_size;
  RopeRotation rotation{};
  std::copy(cosines_.begin(), cosines_.end(), rotation.cosines);
  std::copy(sines_.begin(), sines_.end(), rotation.sines);
  cache_.visit([&](auto* cache) {
    launch_kernel(shift_cache_rows<std::remove_pointer_t<decltype(cache)>>, plane_count(),
                  std::min(rows, count) * row_size / 2, stream_, rotation,
                  cache + (is_toward_start ? destination : destination + count - 1) * row_size, shape_,
                  int(is_toward_start ? row_size : -row_size), int(rows), int(count));
  });
}

}  // namespace duplexrt::cuda
