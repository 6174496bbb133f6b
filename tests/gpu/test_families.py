"""The other model families on the GPU targets. The export itself validates each against its float graph."""

import numpy as np
import pytest
from helpers.export import GANDER_CONFIG, export_models
from operators import assert_cuda_decoder_compatible, assert_tensorrt_10_3_compatible

from duplexrt import load_config
from duplexrt.bundles.profile import get_model_overrides, load_profile
from duplexrt.engines.factory import create_engine
from duplexrt.engines.protocols import get_ranges_path
from duplexrt.models.decoder import GRAPH_FILE
from duplexrt.models.minimind import LOWER_FILE, TALKER_FILE, UPPER_FILE
from duplexrt_tools.model_probes import create_model_probes


@pytest.fixture(scope="module", params=["tensorrt", "cuda"])
def family_bundle(
    request,
    tiny_sources,
    minimind_directory,
    gander_directory,
    tensorrt_bundle,
    full_length,
    tmp_path_factory,
):
    sources = dict.fromkeys(["thinker", "talker"], gander_directory / "tiny") | get_model_overrides(
        load_config(GANDER_CONFIG)
    )
    sources |= tiny_sources | {"omni": minimind_directory / "minimind-3o-moe"}
    if full_length:
        sources |= dict.fromkeys(
            ["language_model", "vision_encoder"], load_profile("vision").models["language_model"]
        )
    return export_models(tmp_path_factory.mktemp("families"), "int4", request.param, **sources)


@pytest.mark.parametrize("family_bundle", ["tensorrt"], indirect=True)
def test_family_graphs_are_tensorrt_10_3_compatible_and_build(
    family_bundle, build_tensorrt_engine, full_length
):
    paths = [path for path in family_bundle.directory.glob("*/*.onnx") if path.parent.name != "voice"]
    assert len(paths) == (27 if full_length else 21)
    for path in paths:
        assert get_ranges_path(path).exists()
        assert_tensorrt_10_3_compatible(path)
        assert build_tensorrt_engine(path) > 0


@pytest.mark.parametrize("family_bundle", ["cuda"], indirect=True)
def test_family_decoders_are_lowered_to_fused_cuda_operators(family_bundle):
    paths = [family_bundle.directory / name / GRAPH_FILE for name in ("thinker", "talker", "turn_state")]
    paths += [family_bundle.directory / "omni" / name for name in (LOWER_FILE, UPPER_FILE, TALKER_FILE)]
    for path in paths:
        assert_cuda_decoder_compatible(path)


def test_family_outputs_on_gpu_engine_match_cpu(family_bundle, emulated_gpu, synthesize_user):
    speech = synthesize_user("Why is the sky blue?")
    engines = create_engine("cpu"), create_engine(family_bundle.manifest.target)
    for cpu_probe, gpu_probe in zip(
        *(create_model_probes(engine, family_bundle, speech) for engine in engines), strict=True
    ):
        assert "Emulator" in gpu_probe.graph.device
        for _ in range(2):
            expected = cpu_probe.run_step()
            assert np.linalg.norm(gpu_probe.run_step() - expected) <= 0.03 * np.linalg.norm(expected), (
                cpu_probe.name
            )
