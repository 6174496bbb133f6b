#include "bindings.h"

PYBIND11_MODULE(_kernels, module) {
  module.doc() = "CPU kernels for audio buffers, log-mel features, KV caches and overlap decoding.";
  duplexrt::bindings::bind_audio(module);
  duplexrt::bindings::bind_kv_cache(module);
  duplexrt::bindings::bind_overlap(module);
}
