"""Exports SoulX-Duplug, which is the GLM-4-Voice tokenizer and Qwen3 with its LoRA merged.

The audio projector receives only codebook rows, so its outputs are precomputed and appended to the embedding
table.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from tokenizers import Tokenizer

from duplexrt._kernels import LogMel
from duplexrt.audio.resample import resample_audio
from duplexrt.bundles.manifest import write_spec
from duplexrt.engines.protocols import EMBEDDINGS_FILE
from duplexrt.errors import ExportError
from duplexrt.models import soulx as runtime
from duplexrt.models.decoder import MAX_STEP_TOKENS
from duplexrt.text.words import split_words
from duplexrt.utils.arrays import CLOCK_RATE_HZ, Array, Floats
from duplexrt_export.architectures.llama import LlamaGraph
from duplexrt_export.architectures.transformer import TransformerLayers
from duplexrt_export.architectures.whisper import embed_mel
from duplexrt_export.checkpoints.chat_template import export_tokenizer
from duplexrt_export.checkpoints.reader import Checkpoint, CheckpointConfig
from duplexrt_export.exporters.encoder import write_encoder
from duplexrt_export.exporters.llm import (
    WEIGHT_FORMATS,
    load_calibration_passages,
    run_decoder,
    write_decoder,
)
from duplexrt_export.graph.builder import Value, make_int64_array
from duplexrt_export.graph.ops import MASKED_SCORE, GraphOps
from duplexrt_export.job import ExportJob, ExportResult
from duplexrt_export.validation import check_argmax_agreement, load_test_voice

WEIGHTS_PATTERN = "SoulX-Duplug/*.pth"
DEFAULT_LORA_ALPHA = 64
LANGUAGE_MODEL_NAMES = {"model.": "llm.base_model.model.model.", "lm_head.": "llm.base_model.model.lm_head."}
UNUSED_TENSORS = "embed_positions2", "ema_count", "ema_weight", "embed_tokens_func"
REQUIRED_CONFIG = {
    "encoder_causal_convolution": True,
    "encoder_causal_attention": False,
    "pooling_kernel_size": 4,
}
VALIDATION_TURNS = 6
CALIBRATION_TURNS = 24
TURN_WORDS = 12
SILENT_CHUNKS = 2  # Before and after each turn.


class _SyntheticTurn(NamedTuple):
    """Synthesized speech, with the expected text and state of each chunk."""

    features: list[dict[str, Array]]
    texts: list[str]
    states: list[runtime.Label]


def export_turn_state(job: ExportJob) -> ExportResult:
    release_config = CheckpointConfig(job.source_path / "config.yaml")
    llm_directory = _find_single_path(job.source_path, "Qwen3*")
    config = CheckpointConfig(_find_single_path(job.source_path, "glm-4-voice-tokenizer") / "config.json")
    if mismatched_keys := [key for key, value in REQUIRED_CONFIG.items() if config[key] != value]:
        raise ExportError(
            f"{config.path} does not describe the GLM-4-Voice tokenizer: `{mismatched_keys[0]}` is unsupported"
        )
    weights = Checkpoint(_find_single_path(job.source_path, WEIGHTS_PATTERN), config)
    weights.lora_alpha = release_config.get_section("model_config").get("lora_alpha", DEFAULT_LORA_ALPHA)
    model = LlamaGraph(
        weights.create_view(LANGUAGE_MODEL_NAMES, CheckpointConfig(llm_directory / "config.json"))
    )
    tokenizer = export_tokenizer(llm_directory, job.output_directory)
    first_code = _save_embedding_table(job, model, weights)
    spec = _build_spec(
        release_config.get_section("infer_config"), model, tokenizer, config["num_mel_bins"], first_code
    )
    write_spec(job.output_directory, spec)

    turns = _synthesize_turns(job, spec.mel_bins)
    validation_turns = list(islice(turns, VALIDATION_TURNS))
    float_scores, scores = write_encoder(
        job,
        runtime.ENCODER_FILE,
        lambda ops: build_audio_tokenizer(ops, weights, runtime.OUTPUT_CODES),
        [features for turn in validation_turns for features in turn.features],
    )
    codes = [
        values.argmax(axis=-1).reshape(-1, runtime.OUTPUT_CODES)[:, -2:] for values in (float_scores, scores)
    ]
    del float_scores, scores
    float_passages, decision_indexes = _build_passages(spec, tokenizer, validation_turns, codes[0])
    calibration_turns = list(islice(turns, CALIBRATION_TURNS)) if job.precision == "int4" else []
    calibration_passages, _ = _build_passages(
        spec, tokenizer, calibration_turns, _encode_turns(job, calibration_turns)
    )

    float_logits = write_decoder(job, model, calibration_passages, float_passages)[decision_indexes]
    weights.require_all_read(*UNUSED_TENSORS)
    passages, _ = _build_passages(spec, tokenizer, validation_turns, codes[1])
    logits = run_decoder(job, model, passages)[decision_indexes]
    # At a gate position, only the choice between text and no text matters.
    gates = (_binarize_logits(values[0::2], spec.end_of_text) for values in (float_logits, logits))
    checks = check_argmax_agreement("gate", *gates)
    checks |= check_argmax_agreement("state", float_logits[1::2], logits[1::2])
    return ExportResult(
        job.target.get_decoder_target().get_stored_format(WEIGHT_FORMATS[job.precision]), checks
    )


def build_audio_tokenizer(ops: GraphOps, weights: Checkpoint, output_code_count: int) -> Value:
    """Score the codebook for the last `output_code_count` codes of the window's chunk."""
    config, width = weights.config, weights.config["d_model"]
    layers = TransformerLayers(ops, weights.create_view({"model.encoder.": "glm_tokenizer."}))
    x = embed_mel(layers, ops.add_input("mel", [1, config["num_mel_bins"], runtime.FRAMES]), pads=[2, 0])
    is_audio = (
        np.arange(runtime.FRAMES // 2) < runtime.FRAMES // 2 * runtime.WINDOW_SAMPLES / runtime.PADDED_SAMPLES
    )
    bias = ops.add_constant(np.where(is_audio, np.float32(0), MASKED_SCORE))
    for index in range(config["quantize_position"]):
        name = f"model.encoder.layers.{index}"
        x = layers.encoder_layer(x, name, width, width // config["encoder_attention_heads"], bias)
    groups = ops.reshape(x, 1, -1, config["pooling_kernel_size"], width)
    pooled = ops.name_value("pooled", ops.add_op("ReduceMean", groups, make_int64_array(2), keepdims=0))
    # The nearest codebook row has the highest score. This stays in float32, because near ties are common.
    codebook = weights["glm_tokenizer.codebook.weight"]
    products = ops.add_op("MatMul", ops.slice_rows(pooled, -1 - output_code_count, -1), codebook.T)
    return ops.add_op("Sub", products, np.square(codebook).sum(axis=1) / np.float32(2))


def _find_single_path(directory: Path, pattern: str) -> Path:
    if len(paths := list(directory.glob(pattern))) != 1:
        raise ExportError(f"{directory} must contain one {pattern}, but has {len(paths)}")
    return paths[0]


def _save_embedding_table(job: ExportJob, model: LlamaGraph, weights: Checkpoint) -> int:
    """Save the text and audio embeddings as one table, and return the index of the first audio code."""
    audio = weights["glm_tokenizer.codebook.weight"]
    for index in 1, 2, 3:
        name = f"audio_projector.linear{index}"
        if index > 1:
            audio = audio.clip(min=0)
        audio = audio @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
    text = model.read_embeddings()
    table = np.concatenate([text, audio], dtype=np.float32 if job.precision == "float" else np.float16)
    np.save(job.output_directory / EMBEDDINGS_FILE, table)
    return len(text)


def _build_spec(
    rules: CheckpointConfig, model: LlamaGraph, tokenizer: Tokenizer, mel_bins: int, first_code: int
) -> runtime.SoulxSpec:
    def get_token_id(name: str) -> int:
        if (token_id := tokenizer.token_to_id(f"<|{name}|>")) is None:
            raise ExportError(f"the tokenizer beside {rules.path} lacks the token <|{name}|>")
        return int(token_id)

    return runtime.SoulxSpec(
        model.spec,
        mel_bins,
        prompt=[get_token_id("task_duplex_predict"), get_token_id("punctuation_off")],
        end_of_text=get_token_id("end_of_sentence"),
        states={label: get_token_id(f"user_{label}") for label in runtime.LABELS},
        first_code=first_code,
        rules=msgspec.convert(dict(rules), runtime.SoulxRules, strict=False),
    )


def _synthesize_turns(job: ExportJob, mel_bins: int) -> Iterator[_SyntheticTurn]:
    tts, log_mel, chunk_samples = load_test_voice(job), LogMel(mel_bins), runtime.CHUNK_SAMPLES
    lines = (line for passage in load_calibration_passages() for line in passage.splitlines())
    for line in (line.removeprefix("User: ") for line in lines if line.startswith("User: ")):
        speech_chunks = list(filter(None, tts.synthesize_stream(" ".join(split_words(line)[:TURN_WORDS]))))
        speech = resample_audio(
            np.concatenate([speech_chunk.samples for speech_chunk in speech_chunks]),
            tts.spec.rate_hz,
            CLOCK_RATE_HZ,
        )
        states: list[runtime.Label] = ["idle"] * SILENT_CHUNKS
        states += ["nonidle"] * (len(speech) // chunk_samples + 1)
        states += ["complete"]
        texts = [""] * len(states)
        for word in speech_chunks[0].words:
            chunk_index = SILENT_CHUNKS + int(word.midpoint_s * CLOCK_RATE_HZ) // chunk_samples
            texts[chunk_index] = f"{texts[chunk_index]} {''.join(filter(str.isalnum, word.text))}".strip()
        audio = np.pad(speech, (runtime.LOOK_BACK_SAMPLES + SILENT_CHUNKS * chunk_samples, 3 * chunk_samples))
        audio += np.random.default_rng(0).normal(0, 1e-3, len(audio))
        windows = (
            audio[chunk_index * chunk_samples :][: runtime.WINDOW_SAMPLES]
            for chunk_index in range(len(states))
        )
        yield _SyntheticTurn(
            [{"mel": runtime.extract_features(log_mel, window)} for window in windows], texts, states
        )


def _encode_turns(job: ExportJob, turns: list[_SyntheticTurn]) -> Array:
    graph = job.engine.load(job.output_directory / runtime.ENCODER_FILE)
    tracked_turns = job.progress.track(turns, description="Calibrating on speech")
    return np.array(
        [
            graph.run(features)[0][0, -2:].argmax(axis=-1)
            for turn in tracked_turns
            for features in turn.features
        ]
    )


def _build_passages(
    spec: runtime.SoulxSpec, tokenizer: Tokenizer, turns: list[_SyntheticTurn], codes: Array
) -> tuple[list[list[int]], list[int]]:
    """Return the tokens of each turn, and the alternating gate and state indexes in their concatenation."""
    passages, decision_indexes, code_pairs, offset = [], [], iter((codes + spec.first_code).tolist()), 0
    for turn in turns:
        tokens = list(spec.prompt)
        for text, state in zip(turn.texts, turn.states, strict=True):
            audio, words = next(code_pairs), [*tokenizer.encode(text).ids, spec.end_of_text]
            if (end := len(tokens) + len(audio) + len(words)) < MAX_STEP_TOKENS:
                decision_indexes += [offset + end - len(words) - 1, offset + end - 1]
                tokens += [*audio, *words, spec.states[state]]
        passages.append(tokens)
        offset += len(tokens)
    return passages, decision_indexes


def _binarize_logits(logits: Floats, token: int) -> Floats:
    """Return the logit of `token` and the highest logit of the other tokens."""
    return np.column_stack([logits[:, token], np.delete(logits, token, axis=1).max(axis=1)])
