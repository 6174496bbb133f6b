// duplexrt._cuda_kernels: the CUDA kernels on CuPy arrays. Callers supply the output buffers, so no call
// allocates device memory.
#include <pybind11/stl.h>

#include "bindings.h"
#include "cuda/kernels.h"
#include "flatten.h"

namespace duplexrt::bindings {
namespace {

// A CuPy array, with the subset of py::array's interface that the shape checks use.
class DeviceArray {
 public:
  DeviceArray(py::handle array, const std::string& name, bool is_int32 = false) : array_(array) {
    if (!py::hasattr(array, "__cuda_array_interface__")) throw py::type_error(name + " must be a CuPy array");
    const py::dict interface = array.attr("__cuda_array_interface__");
    const auto type = interface["typestr"].cast<std::string>();
    require((is_int32 ? type == "<i4" : type == "<f2" || type == "<f4") &&
                (!interface.contains("strides") || interface["strides"].is_none()),
            (name + " must be contiguous " + (is_int32 ? "int32" : "float16 or float32")).c_str());
    shape_ = interface["shape"].cast<std::vector<std::int64_t>>();
    const auto address = interface["data"].cast<std::pair<std::uintptr_t, bool>>().first;
    buffer_ = {reinterpret_cast<void*>(address), type == "<f2"};
  }

  py::ssize_t ndim() const { return py::ssize_t(shape_.size()); }
  std::int64_t shape(py::ssize_t axis) const { return shape_[axis]; }
  py::object attr(const char* name) const { return array_.attr(name); }
  TypedBuffer buffer() const { return buffer_; }

  float* float_data() const {
    require(!buffer_.is_half, "only a table or a cache can be float16");
    return static_cast<float*>(buffer_.data);
  }

 private:
  py::handle array_;
  std::vector<std::int64_t> shape_;
  TypedBuffer buffer_{nullptr, false};
};

cudaStream_t as_stream(std::uintptr_t address) { return reinterpret_cast<cudaStream_t>(address); }

// Returns the data of a flat buffer after checking that it holds at least `count` floats.
float* require_capacity(std::int64_t count, py::handle buffer, const char* name) {
  const DeviceArray array(buffer, name);
  require(get_sample_count(array, name) >= count, (std::string(name) + " is too small").c_str());
  return array.float_data();
}

std::int64_t compute_features(cuda::LogMel& log_mel, py::handle samples, py::handle out, float peak_level) {
  const DeviceArray audio(samples, "samples");
  const std::int64_t count = get_sample_count(audio, "samples"), frames = count_log_mel_frames(count);
  float* const features = require_capacity(frames * log_mel.mel_bins(), out, "out");
  py::gil_scoped_release gil_release;
  log_mel.compute(audio.float_data(), count, features, peak_level);
  return frames;
}

void flatten_unit(py::handle table_array, const IdArray& ids, py::handle out, std::uintptr_t stream,
                  py::handle media_array) {
  const DeviceArray table(table_array, "table");
  require_shape(table, "table", {kAnySize, kAnySize});
  const std::int64_t count = get_sample_count(ids, "ids"), width = table.shape(1);
  std::optional<DeviceArray> media;
  if (!media_array.is_none()) require_shape(media.emplace(media_array, "media"), "media", {kAnySize, width});
  validate_ids(ids.data(), count, table.shape(0), media ? media->shape(0) : 0);
  float* const rows = require_capacity(count * width, out, "out");
  py::gil_scoped_release gil_release;
  cuda::flatten(table.buffer(), ids.data(), count, media ? media->float_data() : nullptr, width, rows,
                as_stream(stream));
}

void select_tokens(py::handle logits_array, py::handle bias_array, py::handle out, std::uintptr_t stream) {
  const DeviceArray logits(logits_array, "logits"), bias(bias_array, "bias"), tokens(out, "out", true);
  require_shape(logits, "logits", {kAnySize, kAnySize});
  const std::int64_t candidate_count = get_sample_count(bias, "bias");
  require(candidate_count > 0 && candidate_count <= logits.shape(1),
          "bias must have 1 to vocabulary size entries");
  require(get_sample_count(tokens, "out") >= logits.shape(0), "out is too small");
  cuda::select_tokens(logits.float_data(), logits.shape(0), logits.shape(1), bias.float_data(),
                      int(candidate_count), static_cast<int*>(tokens.buffer().data), as_stream(stream));
}

std::unique_ptr<cuda::KvWindow> make_window(py::handle array, const std::vector<float>& frequencies,
                                            std::int64_t max_units, std::uintptr_t stream) {
  const DeviceArray cache(array, "cache");
  return std::make_unique<cuda::KvWindow>(cache.buffer(), get_cache_shape(cache, "cache"), frequencies,
                                          max_units, as_stream(stream));
}

void write_rows(cuda::KvWindow& window, py::handle array, std::int64_t tokens,
                std::optional<std::int64_t> start) {
  const DeviceArray rows(array, "rows");
  window.write(rows.buffer(), get_cache_shape(rows, "rows"), tokens, start.value_or(window.length()));
}

std::unique_ptr<cuda::OverlapDecoder> make_decoder(const std::array<std::int64_t, 6>& sizes,
                                                   py::handle storage, std::uintptr_t stream) {
  const OverlapShape shape{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]};
  return std::make_unique<cuda::OverlapDecoder>(
      shape, require_capacity(OverlapDecoder::count_storage_floats(shape), storage, "storage"),
      as_stream(stream));
}

void push(cuda::OverlapDecoder& decoder, py::handle array) {
  const DeviceArray frames(array, "frames");
  require_shape(frames, "frames", {decoder.channels(), kAnySize});
  decoder.push(frames.float_data(), frames.shape(1));
}

std::int64_t next_window(cuda::OverlapDecoder& decoder, std::int64_t new_frames, py::handle out) {
  const std::int64_t width = decoder.plan_window(new_frames);
  if (width > 0) decoder.gather_window(require_capacity(decoder.channels() * width, out, "out"));
  return width;
}

std::int64_t emit(cuda::OverlapDecoder& decoder, py::handle array, py::handle out) {
  const DeviceArray decoded(array, "decoded");
  const std::int64_t count = decoder.planned_samples();
  decoder.emit(decoded.float_data(), get_sample_count(decoded, "decoded"),
               require_capacity(count, out, "out"));
  return count;
}

void bind_cuda(py::module_& module) {
  py::class_<cuda::LogMel>(module, "LogMel")
      .def(py::init(
               [](int mel_bins, std::uintptr_t stream) { return cuda::LogMel(mel_bins, as_stream(stream)); }),
           "mel_bins"_a, "stream"_a)
      .def("compute", &compute_features, "samples"_a, "out"_a, "peak_level"_a = NAN);
  module.def("flatten", &flatten_unit, "table"_a, "ids"_a, "out"_a, "stream"_a, "media"_a = py::none());
  module.def("select_tokens", &select_tokens, "logits"_a, "bias"_a, "out"_a, "stream"_a);
  bind_window<cuda::KvWindow>(module)
      .def(py::init(&make_window), "cache"_a, "inverse_frequencies"_a, "max_units"_a, "stream"_a,
           py::keep_alive<1, 2>())
      .def("write", &write_rows, "rows"_a, "tokens"_a, "start"_a = py::none());
  py::class_<cuda::OverlapDecoder>(module, "OverlapDecoder")
      .def(py::init(&make_decoder), "shape"_a, "storage"_a, "stream"_a, py::keep_alive<1, 3>())
      .def("push", &push, "frames"_a)
      .def("finish", &cuda::OverlapDecoder::finish)
      .def("next_window", &next_window, "new_frames"_a, "out"_a)
      .def("emit", &emit, "decoded"_a, "out"_a);
}

}  // namespace
}  // namespace duplexrt::bindings

PYBIND11_MODULE(_cuda_kernels, module) { duplexrt::bindings::bind_cuda(module); }
