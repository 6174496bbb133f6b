#include "bindings.h"
#include "log_mel.h"
#include "playback.h"
#include "ring.h"

namespace duplexrt::bindings {
namespace {

// Copying an audio callback's block takes under a microsecond, and reacquiring the GIL can take milliseconds.
constexpr std::int64_t kMinGilReleaseSamples = 4096;

template <class Function>
auto run_with_optional_gil_release(std::int64_t count, Function function) {
  std::optional<py::gil_scoped_release> gil_release;
  if (count >= kMinGilReleaseSamples) gil_release.emplace();
  return function();
}

template <auto method, class Self>
auto call_with_input(Self& self, const InputFloats& samples) {
  const std::int64_t count = get_sample_count(samples, "samples");
  const float* data = samples.data();
  return run_with_optional_gil_release(count, [&] { return (self.*method)(data, count); });
}

template <auto method, class Self>
auto call_with_output(Self& self, OutputFloats& out) {
  const std::int64_t count = get_sample_count(out, "out");
  float* data = out.mutable_data();
  return run_with_optional_gil_release(count, [&] { return (self.*method)(data, count); });
}

OutputFloats read_window(const AudioHistory& history, std::int64_t start, std::int64_t count) {
  require(count >= 0, "length_samples cannot be negative");
  OutputFloats out(count);
  float* data = out.mutable_data();
  run_with_optional_gil_release(count, [&] { history.read_window(start, data, count); });
  return out;
}

OutputFloats compute_features(const MelTables& tables, const InputFloats& samples, float peak_level,
                              float dynamic_range) {
  const std::int64_t count = get_sample_count(samples, "samples");
  OutputFloats out({std::int64_t(tables.filters.size()), count_log_mel_frames(count)});
  float* data = out.mutable_data();
  {
    py::gil_scoped_release gil_release;
    compute_log_mel(tables, samples.data(), count, data, peak_level, dynamic_range);
  }
  return out;
}

}  // namespace

void bind_audio(py::module_& module) {
  py::class_<AudioRing>(module, "AudioRing")
      .def(py::init<std::int64_t>(), "capacity_samples"_a)
      .def("write", &call_with_input<&AudioRing::write, AudioRing>, "samples"_a)
      .def("read", &call_with_output<&AudioRing::read, AudioRing>, "out"_a.noconvert())
      .def_property_readonly("available_samples", &AudioRing::available_samples)
      .def_property_readonly("dropped_samples", &AudioRing::dropped_samples);

  py::class_<AudioHistory>(module, "AudioHistory")
      .def(py::init<std::int64_t>(), "capacity_samples"_a)
      .def("append", &call_with_input<&AudioHistory::append, AudioHistory>, "samples"_a)
      .def("read_window", &read_window, "start_sample"_a, "length_samples"_a)
      .def_property_readonly("end_sample", &AudioHistory::end_sample);

  py::class_<Playback>(module, "Playback")
      .def(py::init<std::int64_t, std::int64_t>(), "capacity_samples"_a, "fade_samples"_a)
      .def("write", &call_with_input<&Playback::write, Playback>, "samples"_a)
      .def("pull", &call_with_output<&Playback::pull, Playback>, "out"_a.noconvert())
      .def("pause", &Playback::pause)
      .def("resume", &Playback::resume)
      .def("flush", &Playback::flush)
      .def("expect_more", &Playback::expect_more, "expected"_a)
      .def_property_readonly("written_samples", &Playback::written_samples)
      .def_property_readonly("consumed_samples", &Playback::consumed_samples)
      .def_property_readonly("played_samples", &Playback::played_samples)
      .def_property_readonly("underrun_samples", &Playback::underrun_samples);

  py::class_<MelTables>(module, "LogMel")
      .def(py::init<int>(), "mel_bins"_a)
      .def("compute", &compute_features, "samples"_a, "peak_level"_a = NAN, "depth"_a = kDefaultDynamicRange);
}

}  // namespace duplexrt::bindings
