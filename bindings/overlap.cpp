#include "overlap.h"

#include <pybind11/stl.h>

#include "bindings.h"

namespace duplexrt::bindings {
namespace {

std::unique_ptr<OverlapDecoder> make_decoder(std::int64_t channels, std::int64_t hop_samples,
                                             std::int64_t left_frames, std::int64_t right_frames,
                                             std::int64_t crossfade_samples, std::int64_t capacity_frames) {
  return std::make_unique<OverlapDecoder>(
      OverlapShape{channels, hop_samples, left_frames, right_frames, crossfade_samples, capacity_frames});
}

void push(OverlapDecoder& decoder, const InputFloats& frames) {
  require_shape(frames, "frames", {decoder.channels(), kAnySize});
  const std::int64_t count = frames.shape(1);
  py::gil_scoped_release gil_release;
  decoder.push(frames.data(), count);
}

std::optional<OutputFloats> next_window(OverlapDecoder& decoder, std::int64_t new_frames) {
  const std::int64_t width = decoder.plan_window(new_frames);
  if (width == 0) return std::nullopt;
  OutputFloats window({decoder.channels(), width});
  float* data = window.mutable_data();
  {
    py::gil_scoped_release gil_release;
    decoder.gather_window(data);
  }
  return window;
}

OutputFloats emit(OverlapDecoder& decoder, const InputFloats& decoded) {
  const std::int64_t count = get_sample_count(decoded, "decoded");
  OutputFloats samples(decoder.planned_samples());
  float* data = samples.mutable_data();
  {
    py::gil_scoped_release gil_release;
    decoder.emit(decoded.data(), count, data);
  }
  return samples;
}

}  // namespace

void bind_overlap(py::module_& module) {
  py::class_<OverlapDecoder>(module, "OverlapDecoder")
      .def(py::init(&make_decoder), "channels"_a, "hop_samples"_a, "left_frames"_a, "right_frames"_a,
           "crossfade_samples"_a = 0, "capacity_frames"_a = 4096)
      .def("push", &push, "frames"_a)
      .def("finish", &OverlapDecoder::finish)
      .def("reset", &OverlapDecoder::reset)
      .def("next_window", &next_window, "new_frames"_a)
      .def("emit", &emit, "decoded"_a);
}

}  // namespace duplexrt::bindings
