import subprocess
import sysconfig

import fakes
import msgspec
import pybind11
import pytest
from kernel_check import KERNELS_DIRECTORY

from duplexrt import Config
from duplexrt.config import Devices
from duplexrt.engines.gpu.device import open_gpu
from duplexrt.engines.gpu.graph import InputRanges
from duplexrt.engines.gpu.tensorrt_builder import EngineCache
from duplexrt.engines.protocols import get_ranges_path
from duplexrt.pipelines.bundle_resolver import open_bundle
from duplexrt_tools.commands import export


@pytest.fixture(scope="session")
def trt():
    """TensorRT-RTX, which builds engines with no GPU, but cannot run them."""
    import tensorrt_rtx_libs  # noqa: F401, I001 (loads the libraries)
    import tensorrt_rtx_bindings

    return tensorrt_rtx_bindings


@pytest.fixture(scope="session")
def tensorrt_bundle():
    """The default profile's real weights. Export checks each graph against its float reference."""
    config = Config(devices=Devices(compute="tensorrt"))
    export.run_export(config, None, None, "int4")
    return open_bundle(config)


@pytest.fixture
def build_tensorrt_engine(trt, tmp_path, monkeypatch):
    class AheadOfTimeCache(EngineCache):
        def create_builder_config(self, builder, ranges):
            config = super().create_builder_config(builder, ranges)
            config.num_compute_capabilities = 1
            # The supported target nearest to Orin.
            config.set_compute_capability(trt.ComputeCapability.SM86, 0)
            return config

    def load_engine(path, gpu_name="A", deserialize=len):
        ranges = msgspec.json.decode(get_ranges_path(path).read_bytes(), type=InputRanges)
        return AheadOfTimeCache(trt, gpu_name).load(path, ranges, deserialize)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return load_engine


@pytest.fixture(scope="session")
def cuda_module_path(tmp_path_factory):
    """The CUDA module's own source, compiled as plain C++ against tests/gpu/emulation."""
    path = tmp_path_factory.mktemp("emulated") / "_cuda_kernels.so"
    includes = [
        f"-I{directory}"
        for directory in (KERNELS_DIRECTORY, pybind11.get_include(), sysconfig.get_path("include"))
    ]
    sources = [
        KERNELS_DIRECTORY.parent / "bindings/cuda.cpp",
        *KERNELS_DIRECTORY.glob("*.cpp"),
        *KERNELS_DIRECTORY.glob("cuda/*.cu"),
    ]
    options = ["-std=c++17", "-O1", "-shared", "-fvisibility=hidden"]
    subprocess.run([*fakes.COMPILER, *options, *includes, *sources, "-o", path], check=True)
    return path


@pytest.fixture
def emulated_gpu(monkeypatch, cuda_module_path):
    fakes.install_fakes(monkeypatch, cuda_module_path)
    open_gpu.cache_clear()
    yield
    open_gpu.cache_clear()
