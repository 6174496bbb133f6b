"""Builds the kernels with CMake. The rest of the packaging is in pyproject.toml."""

import os
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        package = self._package = Path(self.get_ext_fullpath(extension.name)).parent.resolve()
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": package,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        self.spawn(["cmake", "--fresh", "-S", str(ROOT), "-B", self.build_temp, *definitions])
        self.spawn(["cmake", "--build", self.build_temp, "--parallel", str(min(os.cpu_count() or 1, 4))])

    def copy_extensions_to_source(self) -> None:
        """Copy the built modules for an editable install, including the CUDA module that setuptools omits."""
        for module in self._package.glob("_*kernels*.so"):
            self.copy_file(str(module), str(ROOT / "runtime" / "duplexrt"))


setup(ext_modules=[Extension("duplexrt._kernels", sources=[])], cmdclass={"build_ext": CMakeBuild})
