"""Writes an encoder graph, calibrated and validated with its float form."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from duplexrt.engines.protocols import CachedGraph, Graph
from duplexrt.utils.arrays import Array, Floats
from duplexrt_export.graph.builder import Value
from duplexrt_export.graph.ops import GraphOps, WeightFormat
from duplexrt_export.job import ExportJob
from duplexrt_export.quantization.calibration import ObserverOps


def get_encoder_weight_format(job: ExportJob) -> WeightFormat:
    return "float" if job.precision == "float" else "int8_rows"


def write_encoder(
    job: ExportJob,
    filename: str,
    build_graph: Callable[[GraphOps], Value],
    samples: Sequence[Mapping[str, Array]],
    bind_graph: Callable[[Graph], Graph | CachedGraph] = lambda graph: graph,
) -> tuple[Floats, Floats]:
    """Write the graph, and return the outputs of the float graph and of the written graph for `samples`."""
    observer = ObserverOps(job.scratch_directory / filename)
    graph = bind_graph(job.engine.load(observer.save_with_observers(build_graph(observer))))
    ops = job.target(job.output_directory / filename, get_encoder_weight_format(job))
    expected = []
    for sample in samples:
        result, *observations = graph.run(sample)
        expected.append(result[0])
        observer.update_peaks(observations, ops.activation_peaks)
    del graph
    ops.add_output("result", build_graph(ops))
    graph = bind_graph(job.engine.load(ops.save()))
    return np.concatenate(expected), np.concatenate([graph.run(sample)[0][0] for sample in samples])
