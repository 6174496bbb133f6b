"""Exports MiniMind-O's thinker and talker, which consist of dense or MoE Qwen3 layers.

The thinker is split at the bridge layer, because its upper half runs only while text is being generated.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from duplexrt.bundles.manifest import write_spec
from duplexrt.errors import ExportError
from duplexrt.models import minimind as runtime
from duplexrt.models.sense_voice import SenseVoice
from duplexrt.pipelines.minimind.generation import MiniMindSampler, generate_steps
from duplexrt.utils.arrays import Floats
from duplexrt_export.architectures.llama import LlamaGraph
from duplexrt_export.architectures.transformer import TransformerLayers
from duplexrt_export.checkpoints.chat_template import (
    export_tokenizer,
    read_chat_format,
    read_message_separators,
)
from duplexrt_export.checkpoints.reader import Checkpoint, CheckpointConfig, load_pickle, save_embeddings
from duplexrt_export.graph.builder import DynamicAxis, Value
from duplexrt_export.graph.cpu_ops import CpuOps
from duplexrt_export.graph.ops import TOKEN_AXIS, GraphOps, Linear, Target, WeightFormat
from duplexrt_export.job import ExportJob, ExportResult, wrap_export_error
from duplexrt_export.validation import check_argmax_agreement, synthesize_test_audio

WEIGHTS_FILE = "pytorch_model.bin"
REQUIRED_CONFIG = {"num_experts_per_tok": 1, "norm_topk_prob": True, "rope_scaling": None}
TALKER_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}  # Upstream ignores the config for these.
MEDIA_AXIS = DynamicAxis("rows", 1, 64, 512)
TEST_QUESTIONS = "Why is the sky blue?", "Tell me a story about a cat."
TEST_STEPS = 40


class MiniMindGraph:
    def __init__(self, directory: Path) -> None:
        config = CheckpointConfig(directory / "config.json")
        if config["model_type"] != "minimind-o":
            raise ExportError(f"{config.path} describes a {config['model_type']} model, not MiniMind-O")
        if mismatched_keys := [
            key for key, value in REQUIRED_CONFIG.items() if config.get(key, value) != value
        ]:
            raise ExportError(f"{config.path} has an unsupported value of `{mismatched_keys[0]}`")
        self.config = config
        self.weights = Checkpoint(directory / WEIGHTS_FILE, config)
        thinker = config | {"model_type": "qwen3"}
        self.thinker = LlamaGraph(self.weights.create_view({}, CheckpointConfig(config.path, thinker)))
        sizes = {
            "hidden_size": config["talker_hidden_size"],
            "num_hidden_layers": config["num_talker_hidden_layers"],
        }
        talker = CheckpointConfig(config.path, thinker | TALKER_HEADS | sizes | {"head_dim": None})
        self.talker = LlamaGraph(self.weights.create_view({"model.": "talker."}, talker))
        self.lower = range(config["bridge_layer"] + 1)
        self.upper = range(len(self.lower), self.thinker.spec.layers)

    def write_graphs(self, directory: Path, target: Target, weight_format: WeightFormat) -> None:
        decoder_target = target.get_decoder_target()
        for filename, graph_target, build_graph in (
            (runtime.LOWER_FILE, decoder_target, self._build_lower_thinker),
            (runtime.UPPER_FILE, decoder_target, self._build_upper_thinker),
            (runtime.TALKER_FILE, decoder_target, self._build_talker),
            (runtime.AUDIO_FILE, target, lambda ops: self._build_projector(ops, "audio_proj.mlp")),
            (runtime.VISION_FILE, target, lambda ops: self._build_projector(ops, "vision_proj.mlp")),
        ):
            ops = graph_target(directory / filename, weight_format)
            ops.add_output("result", build_graph(ops))
            ops.save()
        save_embeddings(directory, self.thinker.read_embeddings())
        np.save(directory / runtime.CODES_FILE, self._compute_code_embeddings())
        np.save(directory / runtime.SPEAKER_FILE, self.weights["talker.spk_proj.weight"])

    def _build_lower_thinker(self, ops: GraphOps) -> Value:
        return self.thinker.build_layers(ops, *ops.add_decoder_inputs(self.thinker.width), self.lower)

    def _build_upper_thinker(self, ops: GraphOps) -> Value:
        x = self.thinker.build_layers(ops, *ops.add_decoder_inputs(self.thinker.width), self.upper)
        return self.thinker.build_head(ops, ops.gather_logit_rows(x))

    def _build_talker(self, ops: GraphOps) -> Value:
        layers = TransformerLayers(ops, self.weights)

        def project_input(x: Value, name: str, scale: str) -> Value:
            x = layers.linear(ops.gelu(layers.linear(x, f"talker.{name}.0")), f"talker.{name}.2")
            gain = self.weights[f"talker.{name}.3.weight"] * self.weights[f"talker.{scale}"]
            return ops.rms_norm(x, gain, self.config["rms_norm_eps"])

        bridge, positions = ops.add_decoder_inputs(self.thinker.width)
        codes = ops.add_input("codes", [1, TOKEN_AXIS, self.talker.width])
        x = ops.add(
            project_input(bridge, "embed_proj", "text_scale"),
            project_input(codes, "codec_proj", "audio_scale"),
        )
        x = self.talker.build_layers(
            ops, ops.name_value("input", x), positions, range(self.talker.spec.layers)
        )
        x = ops.name_value("hidden", self.talker.rms_norm(ops, ops.gather_logit_rows(x), "model.norm"))
        adapters = [f"talker.lm_head.adapters.{index}" for index in range(runtime.CODEBOOKS)]
        down_projections = Linear.concatenate_outputs(
            *(self.weights.read_linear(f"{name}.0") for name in adapters)
        )
        adapter_inputs = ops.split(
            ops.gelu(ops.linear(x, down_projections)),
            *[len(down_projections.weight) // len(adapters)] * len(adapters),
        )
        base = layers.linear(x, "talker.lm_head.base")
        pairs = zip(adapter_inputs, adapters, strict=True)
        return ops.add_op(
            "Concat",
            *(ops.add(base, layers.linear(adapter_input, f"{name}.2")) for adapter_input, name in pairs),
            axis=2,
        )

    def _build_projector(self, ops: GraphOps, name: str) -> Value:
        layers = TransformerLayers(ops, self.weights)
        x = ops.add_input("rows", [1, MEDIA_AXIS, len(self.weights[f"{name}.0.weight"])])
        return layers.linear(
            ops.gelu(layers.linear(layers.layer_norm(x, f"{name}.0"), f"{name}.1")), f"{name}.3"
        )

    def _compute_code_embeddings(self) -> Floats:
        """Return the embeddings of each codebook with its adapter applied, as [codebooks, codes, width]."""
        name, erf = "talker.embed_tokens", np.vectorize(math.erf, otypes=[np.float32])
        tables = []
        for index in range(runtime.CODEBOOKS):
            hidden, up = (self.weights[f"{name}.adapters.{index}.{layer}.weight"] for layer in (0, 2))
            tables.append(
                self.weights[f"{name}.base.weight"] + hidden * (1 + erf(hidden / 2**0.5)) / 2 @ up.T
            )
        return np.stack(tables)


def export_minimind(job: ExportJob) -> ExportResult:
    task = job.progress.add_task("Exporting the thinker and talker", total=2)
    model = MiniMindGraph(job.source_path)

    def write_model(directory: Path, target: Target, weight_format: WeightFormat) -> runtime.MiniMind:
        write_spec(directory, _build_spec(job.source_path, model, directory))
        model.write_graphs(directory, target, weight_format)
        job.progress.advance(task)
        return runtime.MiniMind(job.engine, directory)

    # A model this small loses too much accuracy at 4 bits, and gains little speed.
    weight_format: WeightFormat = "float" if job.precision == "float" else "int8_blocks"
    exported = write_model(job.output_directory, job.target, weight_format)
    model.weights.require_all_read()
    reference = write_model(job.scratch_directory, CpuOps, "float")
    encoder = SenseVoice(job.engine, job.output_directory.with_name("audio_encoder"))
    audio_embeddings = [encoder.encode(synthesize_test_audio(job, question)) for question in TEST_QUESTIONS]
    if audio_embeddings[0].shape[1] != model.config["audio_hidden_size"]:
        raise ExportError(
            f"{job.source_path} was not trained with an audio encoder of width {audio_embeddings[0].shape[1]}"
        )
    text, codes = zip(
        *(_collect_paired_logits(reference, exported, embeddings) for embeddings in audio_embeddings),
        strict=True,
    )
    checks = check_argmax_agreement("text", *np.concatenate(text, axis=1))
    return ExportResult(
        job.target.get_decoder_target().get_stored_format(weight_format),
        checks | check_argmax_agreement("code", *np.concatenate(codes, axis=1)),
    )


def export_speakers(job: ExportJob) -> ExportResult:
    with wrap_export_error(f"{job.source_path} does not contain MiniMind-O's voices"):
        speakers = {
            name: runtime.Speaker(
                voice["ref_codes"].T.tolist(), voice["spk_emb"].float().tolist() if "spk_emb" in voice else []
            )
            for name, voice in load_pickle(job.source_path).items()
        }
    write_spec(job.output_directory, runtime.Speakers(speakers))
    return ExportResult("float", {"voices": len(speakers)})


def _build_spec(source: Path, model: MiniMindGraph, directory: Path) -> runtime.MiniMindSpec:
    config, tokenizer = model.config, export_tokenizer(source, directory)
    before_user, after_user_thinking = read_message_separators(
        source, tokenizer, ["user"], open_thinking=True
    )
    return runtime.MiniMindSpec(
        lower=replace(model.thinker.spec, layers=len(model.lower)),
        upper=replace(model.thinker.spec, layers=len(model.upper)),
        talker=model.talker.spec,
        chat=read_chat_format(source, tokenizer),
        before_user=before_user,
        after_user_thinking=after_user_thinking,
        end_of_thinking=config["think_end_ids"],
        end_token=config["eos_token_id"],
        newline_token=tokenizer.encode("\n").ids[0],
        pad_code=config["audio_pad_token"],
    )


def _collect_paired_logits(
    reference: runtime.MiniMind, exported: runtime.MiniMind, audio_embeddings: Floats
) -> list[Floats]:
    """Generate with `reference`, and feed the same inputs to `exported`.

    Returns the text logits and the code logits. The first axis of each is the reference and the exported
    model.
    """
    text: list[Floats] = []
    codes: list[Floats] = []
    exported_stream = runtime.MiniMindStream(exported)

    class PairedStream(runtime.MiniMindStream):
        def feed_tokens(
            self, tokens: Sequence[int], codec_embeddings: Floats, media: Floats | None, is_thinking: bool
        ) -> runtime.MiniMindLogits:
            reference_logits, exported_logits = (
                super().feed_tokens(tokens, codec_embeddings, media, is_thinking),
                exported_stream.feed_tokens(tokens, codec_embeddings, media, is_thinking),
            )
            if is_thinking:
                text.append(np.stack([reference_logits.text, exported_logits.text]))
            codes.append(np.stack([reference_logits.codes, exported_logits.codes]))
            return reference_logits

    prompt = reference.build_prompt([reference.project_audio(audio_embeddings)])
    for _ in generate_steps(PairedStream(reference), prompt, MiniMindSampler(rng=None), TEST_STEPS):
        pass
    return [np.stack(text, axis=1), np.concatenate(codes, axis=1)]
