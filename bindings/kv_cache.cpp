#include <pybind11/stl.h>

#include "bindings.h"
#include "flatten.h"
#include "kv_window.h"

namespace duplexrt::bindings {
namespace {

TypedBuffer to_typed_buffer(const py::array& array, const std::string& name) {
  const char type = array.dtype().char_();
  require((type == 'e' || type == 'f') && (array.flags() & py::array::c_style),
          (name + " must be contiguous float16 or float32").c_str());
  require(array.dtype().attr("isnative").cast<bool>(), (name + " must be in native byte order").c_str());
  return {const_cast<void*>(array.data()), type == 'e'};
}

void flatten_unit(const py::array& table, const IdArray& ids, OutputFloats& out,
                  const std::optional<InputFloats>& media) {
  const TypedBuffer table_rows = to_typed_buffer(table, "table");
  require_shape(table, "table", {kAnySize, kAnySize});
  require_shape(ids, "ids", {kAnySize});
  const std::int64_t count = ids.size(), width = table.shape(1);
  require_shape(out, "out", {count, width});
  if (media) require_shape(*media, "media", {kAnySize, width});
  validate_ids(ids.data(), count, table.shape(0), media ? media->shape(0) : 0);
  const float* media_rows = media ? media->data() : nullptr;
  float* rows = out.mutable_data();
  py::gil_scoped_release gil_release;
  table_rows.visit([&](const auto* data) { flatten(data, ids.data(), count, media_rows, width, rows); });
}

std::unique_ptr<KvWindow> make_window(const py::array& cache, const std::vector<float>& frequencies,
                                      std::int64_t max_units) {
  require(cache.writeable(), "cache must be writeable");
  return std::make_unique<KvWindow>(to_typed_buffer(cache, "cache"), get_cache_shape(cache, "cache"),
                                    frequencies, max_units);
}

void write_rows(KvWindow& window, const py::array& rows, std::int64_t tokens,
                std::optional<std::int64_t> start) {
  const TypedBuffer data = to_typed_buffer(rows, "rows");
  const CacheShape shape = get_cache_shape(rows, "rows");
  py::gil_scoped_release gil_release;
  window.write(data, shape, tokens, start.value_or(window.length()));
}

}  // namespace

void bind_kv_cache(py::module_& module) {
  module.attr("MEDIA_ID") = kMediaId;
  module.def("flatten", &flatten_unit, "table"_a, "ids"_a, "out"_a.noconvert(), "media"_a = py::none());

  bind_window<KvWindow>(module)
      .def(py::init(&make_window), "cache"_a.noconvert(), "inverse_frequencies"_a, "max_units"_a,
           py::keep_alive<1, 2>())
      .def("write", &write_rows, "rows"_a, "tokens"_a, "start"_a = py::none());
}

}  // namespace duplexrt::bindings
