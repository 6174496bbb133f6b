cmake_minimum_required(VERSION 3.24)
project(duplexrt LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR $ENV{DUPLEXRT_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-ffp-contract=fast>")
add_link_options(-s)

add_library(kernels STATIC kernels/kv_window.cpp kernels/log_mel.cpp kernels/overlap.cpp)
target_include_directories(kernels PUBLIC kernels)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_kernels NO_EXTRAS bindings/audio.cpp bindings/kv_cache.cpp bindings/module.cpp
                    bindings/overlap.cpp)
target_link_libraries(_kernels PRIVATE kernels)

# The CUDA kernels are a module of their own, so the package imports where there is no driver.
include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
  set(CMAKE_CUDA_STANDARD 17)
  # Orin, Hopper, and PTX from which a driver can compile for any GPU since Turing.
  set(CMAKE_CUDA_ARCHITECTURES 87-real 90-real 75-virtual)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 110-real) # Thor
  endif()
  pybind11_add_module(_cuda_kernels NO_EXTRAS bindings/cuda.cpp kernels/cuda/flatten.cu kernels/cuda/log_mel.cu
                      kernels/cuda/overlap.cu kernels/cuda/select_tokens.cu)
  target_include_directories(_cuda_kernels SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(_cuda_kernels PRIVATE
                         "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
  target_link_libraries(_cuda_kernels PRIVATE kernels)
endif()
