// The CPU and CUDA kernels behind one C interface, so that checking them needs nvcc and no Python headers.
#include "cuda/kernels.h"
#include "flatten.h"

using namespace duplexrt;
using Size = std::int64_t;

extern "C" {

void compute_log_mel(Size on_gpu, const float* samples, Size count, float* out) {
  static const MelTables tables(80);
  static auto* const device = new cuda::LogMel(80, nullptr);  // Never freed, since CUDA may unload first
  on_gpu ? device->compute(samples, count, out) : duplexrt::compute_log_mel(tables, samples, count, out);
}

void flatten_tokens(Size on_gpu, Half* table, const Size* ids, Size count, const float* media, Size width,
                    float* out) {
  on_gpu ? cuda::flatten(table, ids, count, media, width, out, nullptr)
         : flatten(table, ids, count, media, width, out);
}

// Fills the cache, evicts one unit, and appends `new_rows`.
void evict_and_append(Size on_gpu, Half* cache, const CacheShape* shape, const float* frequencies,
                      Size pinned, Size unit, Half* new_rows) {
  const std::vector<float> rope(frequencies, frequencies + shape->head_size / 2);
  const std::unique_ptr<KvWindow> window(on_gpu ? new cuda::KvWindow(cache, *shape, rope, 8, nullptr)
                                                : new KvWindow(cache, *shape, rope, 8));
  window->advance(pinned);
  window->pin_prefix();
  window->advance(unit);
  window->close_unit();
  window->advance(shape->capacity - pinned - unit);
  window->evict_to_fit(unit);
  window->write(new_rows, {shape->layers, shape->heads, unit, shape->head_size}, unit, window->length());
}

// Decodes the next window. A null `frames` resets the decoder.
void decode_window(Size on_gpu, const OverlapShape* shape, float* storage, const float* frames, Size count,
                   float* window, const float* decoded, float* out) {
  static std::unique_ptr<OverlapDecoder> decoder;
  if (!frames)
    return decoder.reset(on_gpu ? new cuda::OverlapDecoder(*shape, storage, nullptr)
                                : new OverlapDecoder(*shape));
  decoder->push(frames, count);
  if (const Size width = decoder->plan_window(count)) {
    decoder->gather_window(window);
    decoder->emit(decoded, width * shape->hop_samples, out);
  }
}

// The CPU engine uses NumPy for this, so the host branch is only a reference.
void select_tokens(Size on_gpu, const float* logits, Size width, const float* bias, Size candidate_count,
                   int* token) {
  if (on_gpu) return cuda::select_tokens(logits, 1, width, bias, int(candidate_count), token, nullptr);
  *token = 0;
  for (int index = 1; index < candidate_count; ++index)
    if (logits[index] + bias[index] > logits[*token] + bias[*token]) *token = index;
}

}  // extern "C"
