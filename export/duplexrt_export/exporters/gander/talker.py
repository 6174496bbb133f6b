"""Exports Gander's talker, which is a Llama over speech codes, with token2wav and its reference voice."""

from pathlib import Path

import numpy as np

from duplexrt.bundles.manifest import write_spec
from duplexrt.models.gander import flow, hift, talker
from duplexrt.utils.arrays import Floats
from duplexrt.utils.steps import run_to_completion
from duplexrt_export.architectures.llama import LlamaGraph
from duplexrt_export.architectures.transformer import TransformerLayers
from duplexrt_export.checkpoints.reader import Checkpoint, CheckpointConfig, save_embeddings
from duplexrt_export.exporters.encoder import write_encoder
from duplexrt_export.exporters.gander.flow import write_flow
from duplexrt_export.exporters.gander.hift import write_hift
from duplexrt_export.exporters.gander.reference_voice import load_reference_voice
from duplexrt_export.exporters.llm import validate_decoder, write_decoder
from duplexrt_export.graph.builder import DynamicAxis, Value, make_int64_array
from duplexrt_export.graph.cpu_ops import CpuOps
from duplexrt_export.graph.ops import TOKEN_AXIS, GraphOps, Target
from duplexrt_export.job import ExportJob, ExportResult
from duplexrt_export.validation import check_cosine_similarity

RENAMES = {"model.embed_tokens": "emb_code.0", "lm_head": "head_code.0", "": "tts."}
# The defaults of transformers, which the config omits.
LLAMA_DEFAULTS = {"model_type": "llama", "rms_norm_eps": 1e-6}
TEST_CODE_COUNT = 64


def export_talker(job: ExportJob) -> ExportResult:
    source = job.source_path / "talker"
    config = CheckpointConfig(source / "talker_config.json").get_section("tts_config")
    voice = load_reference_voice(job.sources.get("reference_voice", ""), source / "assets", job.engine)
    weights = Checkpoint(source, CheckpointConfig(config.path, config | LLAMA_DEFAULTS)).create_view(RENAMES)
    model = LlamaGraph(weights)
    save_embeddings(job.output_directory, model.read_embeddings())
    np.save(job.output_directory / talker.TEXT_FILE, weights["emb_text.weight"])
    job = job.promote_int4_to_int8()
    capacity_axis = DynamicAxis("capacity", 16, model.spec.max_positions, model.spec.max_positions)
    validation_passages = [np.resize(voice.codes, TEST_CODE_COUNT).tolist()]
    float_logits = write_decoder(job, model, [], validation_passages, capacity_axis)
    result = validate_decoder(job, "talker", model, float_logits, validation_passages)

    def build_projector(ops: GraphOps) -> Value:
        layers = TransformerLayers(ops, weights)
        x = ops.add_input("states", [1, TOKEN_AXIS, config["llm_dim"]])
        x = layers.linear(
            ops.relu(layers.linear(x, "projector_semantic.linear1")), "projector_semantic.linear2"
        )
        squares = ops.add_op("ReduceSum", ops.add_op("Mul", x, x), make_int64_array(-1))
        return ops.add_op("Div", x, ops.add_op("Sqrt", ops.add(squares, np.array(1e-24, np.float32))))

    hidden_states = np.random.default_rng(0).standard_normal((1, 8, config["llm_dim"]), np.float32)
    check_cosine_similarity(
        "talker's projector",
        *write_encoder(job, talker.PROJECTOR_FILE, build_projector, [{"states": hidden_states}]),
    )
    weights.require_all_read("tts.model.embed_tokens", "tts.projector_spk")

    def write_token2wav(directory: Path, target: Target) -> tuple[Floats, hift.Hift]:
        flow_weights, hift_weights = (
            Checkpoint(source / f"assets/token2wav/{name}.pt", config) for name in ("flow", "hift")
        )
        spec = talker.TalkerSpec(
            model.spec,
            config["audio_bos_token_id"],
            config["num_audio_tokens"] - 1,
            write_flow(flow_weights, voice, directory, target),
            write_hift(hift_weights, directory, target),
        )
        write_spec(directory, spec)
        stream = flow.FlowStream(flow.Flow(job.engine, directory, spec.flow))
        stream.reset()
        mel = run_to_completion(stream.generate_mel(validation_passages[0][:8], is_last=True))
        return mel, hift.Hift(job.engine, directory, spec.hift)

    float_mel, float_hift = write_token2wav(job.scratch_directory, CpuOps)
    mel, exported_hift = write_token2wav(job.output_directory, job.target)
    # Both vocoders get the same source signal, because a small pitch difference shifts its phase.
    source_samples = float_hift.generate_source(float_mel, np.random.default_rng(0))
    waveforms = (vocoder.decode(float_mel, source_samples)[None] for vocoder in (float_hift, exported_hift))
    checks = {
        "flow_similarity": check_cosine_similarity("flow model", float_mel.T, mel.T),
        "vocoder_similarity": check_cosine_similarity("vocoder", next(waveforms), next(waveforms)),
    }
    return ExportResult(result.weight_format, result.checks | checks)
