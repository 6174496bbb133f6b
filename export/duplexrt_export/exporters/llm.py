"""Exports a Llama or Qwen3 chat checkpoint, and validates it against the float graph."""

from importlib.resources import files

import numpy as np
from tokenizers import Tokenizer

from duplexrt.bundles.manifest import write_spec
from duplexrt.engines.protocols import EMBEDDINGS_FILE
from duplexrt.models.decoder import GRAPH_FILE, MAX_STEP_TOKENS, Decoder, DecoderStream
from duplexrt.models.llm import ChatFormat, LanguageModelSpec
from duplexrt.utils.arrays import Floats
from duplexrt_export.architectures.llama import LlamaGraph
from duplexrt_export.checkpoints.chat_template import export_tokenizer, read_chat_format
from duplexrt_export.checkpoints.reader import Checkpoint, save_embeddings
from duplexrt_export.graph.builder import DynamicAxis
from duplexrt_export.graph.ops import CAPACITY_AXIS, WeightFormat
from duplexrt_export.job import ExportJob, ExportResult, Precision
from duplexrt_export.quantization.calibration import LayerwiseCalibrator
from duplexrt_export.validation import check_kl_divergence

WEIGHT_FORMATS: dict[Precision, WeightFormat] = {
    "int4": "int4_blocks",
    "int8": "int8_blocks",
    "float": "float",
}
VALIDATION_STRIDE = 7  # Every seventh passage is used for validation instead of calibration.
MAX_DIVERGENCE_NATS = 0.25


def export_llm(job: ExportJob) -> ExportResult:
    checkpoint = Checkpoint(job.source_path)
    unused_tensors = ["rotary_emb.inv_freq"]
    if checkpoint.config["model_type"] == "idefics3":
        unused_tensors += ["model.vision_model.", "model.connector."]
        checkpoint = checkpoint.create_view(
            {"model.": "model.text_model."}, checkpoint.config.get_section("text_config")
        )
        # The calibration text has no images, and a model this small gains little from 4 bits.
        job = job.promote_int4_to_int8()
    model = LlamaGraph(checkpoint)
    tokenizer = export_tokenizer(job.source_path, job.output_directory)
    chat = read_chat_format(job.source_path, tokenizer)
    write_spec(job.output_directory, LanguageModelSpec(model.spec, chat))
    save_embeddings(job.output_directory, model.read_embeddings())

    passages = [tokens[: model.spec.max_positions] for tokens in _tokenize_passages(tokenizer, chat)]
    validation_passages = [tokens[:MAX_STEP_TOKENS] for tokens in passages[::VALIDATION_STRIDE]]
    calibration_passages = [tokens for index, tokens in enumerate(passages) if index % VALIDATION_STRIDE]
    float_logits = write_decoder(job, model, calibration_passages, validation_passages)
    checkpoint.require_all_read(*unused_tensors)
    return validate_decoder(job, "language model", model, float_logits, validation_passages)


def validate_decoder(
    job: ExportJob, name: str, model: LlamaGraph, float_logits: Floats, validation_passages: list[list[int]]
) -> ExportResult:
    checks = check_kl_divergence(
        name, float_logits, run_decoder(job, model, validation_passages), MAX_DIVERGENCE_NATS
    )
    return ExportResult(
        job.target.get_decoder_target().get_stored_format(WEIGHT_FORMATS[job.precision]), checks
    )


def write_decoder(
    job: ExportJob,
    model: LlamaGraph,
    calibration_passages: list[list[int]],
    validation_passages: list[list[int]],
    capacity_axis: DynamicAxis = CAPACITY_AXIS,
    with_hidden: bool = False,
) -> Floats:
    """Write the decoder graph, and return the float logits of `validation_passages`.

    The embedding table must already be in `job.output_directory`.
    """
    embedding_table = np.load(job.output_directory / EMBEDDINGS_FILE, mmap_mode="r")
    hessian_passages = calibration_passages if job.precision == "int4" else []
    calibrator = LayerwiseCalibrator(
        model, embedding_table, job.engine, job.scratch_directory, hessian_passages, validation_passages
    )
    del embedding_table
    ops = job.target.get_decoder_target()(job.output_directory / GRAPH_FILE, WEIGHT_FORMATS[job.precision])
    ops.capacity_axis = capacity_axis
    x, positions = ops.add_decoder_inputs(model.width)
    rope = model.add_rope_tables(ops)
    for index in job.progress.track(range(model.spec.layers), description="Exporting the decoder"):
        ops.hessians, ops.activation_peaks = calibrator.run_layer(index)
        x = model.build_layer(ops, x, positions, rope, index, cache_index=index)
    ops.hessians, ops.activation_peaks = calibrator.run_head()
    ops.add_output("logits", model.build_head(ops, ops.gather_logit_rows(x)))
    if with_hidden:
        ops.add_output("hidden", "hidden")
    ops.save()
    return calibrator.logits


def run_decoder(job: ExportJob, model: LlamaGraph, passages: list[list[int]]) -> Floats:
    decoder = Decoder(job.engine, job.output_directory, model.spec)
    return np.concatenate(
        [DecoderStream(decoder, len(tokens)).feed_tokens(tokens, len(tokens)) for tokens in passages]
    )


def load_calibration_passages() -> list[str]:
    return (
        files("duplexrt_export.quantization")
        .joinpath("calibration.txt")
        .read_text(encoding="utf-8")
        .split("\n\n")
    )


def _tokenize_passages(tokenizer: Tokenizer, chat: ChatFormat) -> list[list[int]]:
    """Tokenize the calibration text, with its dialogues in the model's chat format."""
    passages = []
    for passage in load_calibration_passages():
        if not passage.startswith("User: "):
            passages.append(tokenizer.encode(passage).ids)
            continue
        tokens = (
            chat.before_system
            + tokenizer.encode(f"{chat.message_prefix}You are a helpful assistant.").ids
            + chat.after_system
        )
        for line in passage.splitlines():
            role, _, text = line.partition(": ")
            tokens += tokenizer.encode(chat.message_prefix + text).ids + (
                chat.after_user if role == "User" else chat.after_assistant
            )
        passages.append(tokens)
    return passages
