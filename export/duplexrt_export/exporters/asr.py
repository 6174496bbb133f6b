"""Exports the ASR model, and validates it against the float graph."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from duplexrt._kernels import LogMel
from duplexrt.bundles.manifest import write_spec
from duplexrt.errors import ExportError
from duplexrt.models import whisper as runtime
from duplexrt.models.decoder import GRAPH_FILE
from duplexrt.utils.arrays import CLOCK_RATE_HZ, Floats
from duplexrt_export.architectures.whisper import WINDOW_POSITIONS, PaddingKvCache, WhisperGraph
from duplexrt_export.checkpoints.chat_template import export_tokenizer
from duplexrt_export.checkpoints.reader import Checkpoint, CheckpointConfig, save_embeddings
from duplexrt_export.exporters import sense_voice
from duplexrt_export.exporters.encoder import get_encoder_weight_format
from duplexrt_export.graph.cpu_ops import CpuOps
from duplexrt_export.graph.ops import Target, WeightFormat
from duplexrt_export.job import ExportJob, ExportResult
from duplexrt_export.validation import check_kl_divergence, synthesize_test_audio

# Padding positions are similar to each other, so all but the last few are subsampled.
PADDING_STRIDE = 16
PADDING_TAIL_POSITIONS = 20
MAX_DIVERGENCE_NATS = 0.1
# Whisper continues in the script of its prompt. Without one, it picks either Chinese script.
SIMPLIFIED_CHINESE = "<|startofprev|>这是简体中文。"
SHORT_SENTENCE = "Hello there."


def export_asr(job: ExportJob) -> ExportResult:
    if (job.source_path / sense_voice.NORMALIZATION_FILE).exists():
        return sense_voice.export_sense_voice_asr(job)
    task = job.progress.add_task("Exporting the ASR model", total=4)
    checkpoint = Checkpoint(job.source_path)
    model = WhisperGraph(checkpoint)
    padded = np.zeros(30 * CLOCK_RATE_HZ, np.float32)
    # The stored padding is the silence that follows a short sentence.
    short_speech = synthesize_test_audio(job, SHORT_SENTENCE)[: runtime.MIN_SAMPLES]
    padded[: len(short_speech)] = short_speech
    mel = LogMel(model.mel_bins).compute(padded)
    padding_cache = _compute_padding_cache(job, model, mel)
    job.progress.advance(task)

    def write_model(directory: Path, target: Target, weight_format: WeightFormat) -> runtime.WhisperStream:
        tokenizer = export_tokenizer(job.source_path, directory, decode_only=True)
        write_spec(directory, _build_spec(job.source_path, model, tokenizer, float(mel.max())))
        save_embeddings(directory, model.read_embeddings())
        encoder = target(directory / runtime.ENCODER_FILE, weight_format)
        decoder = target.get_decoder_target()(directory / GRAPH_FILE, weight_format)
        model.build_encoder(encoder, padding_cache)
        model.build_decoder(decoder)
        encoder.save()
        decoder.save()
        job.progress.advance(task)
        return runtime.WhisperStream(runtime.Whisper(job.engine, directory), "en")

    reference = write_model(job.scratch_directory, CpuOps, "float")
    weight_format = get_encoder_weight_format(job)
    exported = write_model(job.output_directory, job.target, weight_format)
    checkpoint.require_all_read("proj_out.weight")
    speech = synthesize_test_audio(job)
    tokens = reference.transcribe(speech).tokens
    logits = [stream.compute_logits(speech, tokens) for stream in (reference, exported)]
    checks = check_kl_divergence("recogniser", logits[0], logits[1], MAX_DIVERGENCE_NATS)
    job.progress.advance(task)
    targets = job.target, job.target.get_decoder_target()
    stored_formats = {target.get_stored_format(weight_format) for target in targets}
    return ExportResult(" and ".join(sorted(stored_formats)), checks)


def _compute_padding_cache(job: ExportJob, model: WhisperGraph, mel: Floats) -> PaddingKvCache:
    ops = CpuOps(job.scratch_directory / "padded.onnx", "float")
    model.build_encoder(ops, None)
    outputs = job.engine.load(ops.save()).run({"mel": mel[None]})
    tail_start = WINDOW_POSITIONS - PADDING_TAIL_POSITIONS
    sampled_positions = np.arange(
        runtime.MIN_SAMPLES // runtime.SAMPLES_PER_POSITION, tail_start, PADDING_STRIDE
    )
    stored_positions = np.concatenate([sampled_positions, np.arange(tail_start, WINDOW_POSITIONS)])
    return PaddingKvCache(
        keys_and_values=[output[:, :, stored_positions] for output in outputs],
        bias=np.log(np.diff(stored_positions, append=WINDOW_POSITIONS)).astype(np.float32),
        positions=stored_positions.astype(np.float32),
    )


def _build_spec(
    source: Path, model: WhisperGraph, tokenizer: Tokenizer, mel_peak: float
) -> runtime.WhisperSpec:
    generation = CheckpointConfig(source / "generation_config.json")
    start_token, no_timestamps_token = (
        generation["decoder_start_token_id"],
        generation["no_timestamps_token_id"],
    )
    if generation.get("is_multilingual"):
        transcribe_token = generation["task_to_id"]["transcribe"]
        prompts = {
            name.strip("<|>"): [start_token, token, transcribe_token, no_timestamps_token]
            for name, token in generation["lang_to_id"].items()
        }
        prompts["zh"][:0] = tokenizer.encode(SIMPLIFIED_CHINESE).ids
    else:
        prompts = {"en": [start_token, no_timestamps_token]}
    end_token = tokenizer.token_to_id("<|endoftext|>")
    if end_token is None:
        raise ExportError(f"the tokenizer in {source} is not Whisper's")
    return runtime.WhisperSpec(
        decoder=model.spec,
        mel_bins=model.mel_bins,
        mel_peak=mel_peak,
        prompts=prompts,
        start_token=start_token,
        end_token=end_token,
        no_speech_token=no_timestamps_token - 1,
        suppressed_tokens=generation["suppress_tokens"],
    )
