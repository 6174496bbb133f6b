#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>
#include <string>

#include "kv_window.h"

namespace duplexrt::bindings {

namespace py = pybind11;
using namespace py::literals;

// Inputs of another dtype or layout are converted. Outputs are noconvert, because writes to a copy are lost.
using InputFloats = py::array_t<float, py::array::c_style | py::array::forcecast>;
using OutputFloats = py::array_t<float, py::array::c_style>;

using IdArray = py::array_t<std::int64_t, py::array::c_style>;

inline constexpr std::int64_t kAnySize = -1;

template <class Array>
void require_shape(const Array& array, const char* name, std::initializer_list<std::int64_t> shape) {
  bool is_match = array.ndim() == py::ssize_t(shape.size());
  py::ssize_t axis = 0;
  for (std::int64_t size : shape) {
    is_match = is_match && (size == kAnySize || size == array.shape(axis));
    ++axis;
  }
  if (is_match) return;
  std::string expected;
  for (std::int64_t size : shape) {
    expected += (expected.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  }
  throw py::value_error(std::string(name) + " has shape " + std::string(py::str(array.attr("shape"))) +
                        ", expected (" + expected + ")");
}

template <class Array>
std::int64_t get_sample_count(const Array& samples, const char* name) {
  require_shape(samples, name, {kAnySize});
  return samples.shape(0);
}

template <class Array>
CacheShape get_cache_shape(const Array& cache, const char* name) {
  require_shape(cache, name, {kAnySize, 2, kAnySize, kAnySize, kAnySize});
  return {cache.shape(0), cache.shape(2), cache.shape(3), cache.shape(4)};
}

// Binds the methods that take no array, which are the same for the CPU and CUDA classes.
template <class Window>
py::class_<Window> bind_window(py::module_& module) {
  return py::class_<Window>(module, "KvWindow")
      .def("advance", &Window::advance, "tokens"_a)
      .def("rollback", &Window::rollback, "length"_a)
      .def("pin_prefix", &Window::pin_prefix)
      .def("close_unit", &Window::close_unit)
      .def("reopen_unit", &Window::reopen_unit)
      .def("evict_to_fit", &Window::evict_to_fit, "tokens"_a, py::call_guard<py::gil_scoped_release>())
      .def("splice", &Window::splice, "start"_a, "removed"_a, "inserted"_a,
           py::call_guard<py::gil_scoped_release>())
      .def("clear", &Window::clear)
      .def_property_readonly("length", &Window::length)
      .def_property_readonly("pinned_length", &Window::pinned_length)
      .def_property_readonly("closed_length", &Window::closed_length)
      .def_property_readonly("unit_count", &Window::unit_count)
      .def_property_readonly("capacity", &Window::capacity);
}

void bind_audio(py::module_& module);
void bind_kv_cache(py::module_& module);
void bind_overlap(py::module_& module);

}  // namespace duplexrt::bindings
