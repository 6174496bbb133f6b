"""Creates the engine for a compute target. An unavailable device is an error, never a fallback."""

from duplexrt.engines.gpu.device import open_gpu
from duplexrt.engines.gpu.graph import GpuEngine
from duplexrt.engines.gpu.ort_cuda_backend import OrtCudaBackend
from duplexrt.engines.gpu.tensorrt_backend import TensorRtBackend
from duplexrt.engines.onnx_runtime import OnnxRuntimeEngine
from duplexrt.engines.protocols import Engine


def create_engine(compute: str, threads: int = 0) -> Engine:
    cpu_engine = OnnxRuntimeEngine(threads)
    if compute == "cpu":
        return cpu_engine
    gpu = open_gpu()
    backend = OrtCudaBackend(gpu) if compute == "cuda" else TensorRtBackend(gpu)
    return GpuEngine(gpu, backend, OrtCudaBackend(gpu) if compute == "hybrid" else backend, cpu_engine)
