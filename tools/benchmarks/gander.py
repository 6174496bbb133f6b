"""Times Gander at its real sizes with random weights. See docs/benchmarks.md."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import psutil
import torch
from safetensors.numpy import save_file
from timing import ENGINE, export_and_measure

from duplexrt.models.decoder import MAX_STEP_TOKENS
from duplexrt.models.gander.encoders import AudioEncoderStream
from duplexrt.models.gander.hift import RATE_HZ
from duplexrt.models.gander.talker import Talker, TalkerChunk, TalkerStream
from duplexrt.models.gander.thinker import Thinker, ThinkerStream
from duplexrt.utils.arrays import CLOCK_RATE_HZ, Array, Floats

THINKER_SIZES = {
    "hidden_size": 4096,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
AUDIO_SIZES = {"d_model": 1024, "encoder_layers": 24, "encoder_attention_heads": 16}
TALKER_SIZES = {
    "llm_dim": 4096,
    "hidden_size": 768,
    "num_hidden_layers": 20,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
}
VOICE_CODES = 150  # 6 s
WINDOW_UNITS = 128
LISTENING_TOKENS = 13
LONG_RUN_UNITS = 1000


def bench_gander(reference_directory: Path, work_directory: Path, speech: Floats) -> None:
    data_directory = Path(__file__).parents[2] / "tests/data"
    options = "--precision", "float", "--config", str(data_directory / "gander-tiny.toml")
    tiny_bundle = export_and_measure(
        "gander",
        work_directory / "tiny",
        lambda checkpoint_directory: shutil.copytree(
            reference_directory / "gander/tiny", checkpoint_directory
        ),
        *options,
    )
    _bench_long_run(
        Thinker(ENGINE, tiny_bundle.get_model_directory("thinker"), has_tools=True),
        np.resize(speech, CLOCK_RATE_HZ),
    )

    voice = {"codes": [0] * VOICE_CODES, "speaker": [1] * 192, "mel": [[-5] * 80] * 2 * VOICE_CODES}
    (work_directory / "voice.json").write_text(json.dumps(voice))
    config = (
        (data_directory / "gander-tiny.toml")
        .read_text()
        .replace("gander/voice", str(work_directory.resolve() / "voice"))
    )
    (work_directory / "gander.toml").write_text(
        config.replace('"gander/', f'"{data_directory.resolve()}/gander/')
    )
    bundle = export_and_measure(
        "gander",
        work_directory,
        lambda checkpoint_directory: _write_checkpoint(reference_directory / "gander", checkpoint_directory),
        "--config",
        str(work_directory / "gander.toml"),
    )
    _bench_units(
        Thinker(ENGINE, bundle.get_model_directory("thinker"), has_tools=False),
        np.resize(speech, CLOCK_RATE_HZ),
    )
    stream = TalkerStream(Talker(ENGINE, bundle.get_model_directory("talker")), np.random.default_rng(0))
    stream.start_turn()
    start_s, chunk = (
        time.perf_counter(),
        TalkerChunk([0] * 8, np.ones((8, THINKER_SIZES["hidden_size"]), np.float32), is_last=False),
    )
    audio_duration_s = (
        sum(len(samples) for samples in stream.synthesize(chunk) if samples is not None) / RATE_HZ
    )
    print(
        f"  the talker and token2wav: {time.perf_counter() - start_s:.1f} s for {audio_duration_s:.1f} s of audio"
    )


def _bench_long_run(model: Thinker, audio: Floats) -> None:
    stream, audio_encoder = (
        ThinkerStream(model, 12_288),
        AudioEncoderStream(model.audio_encoder, model.spec.audio_encoder),
    )
    stream.set_slate("")
    times_ms, resident_mb = [], []
    for _ in range(LONG_RUN_UNITS):
        start_s = time.perf_counter()
        stream.open_unit(audio_encoder.encode(audio))
        stream.close_unit([model.controls.listen])
        times_ms.append(1000 * (time.perf_counter() - start_s))
        resident_mb.append(psutil.Process().memory_info().rss / 1e6)
    print("The tiny checkpoint, listening")
    for span in slice(200, 400), slice(800, 1000):
        print(
            f"  units {span.start} to {span.stop}: {np.median(times_ms[span]):.2f} ms, {max(resident_mb[span]):.0f} MB"
        )


def _bench_units(model: Thinker, audio: Floats) -> None:
    stream, audio_encoder = (
        ThinkerStream(model, 12_288),
        AudioEncoderStream(model.audio_encoder, model.spec.audio_encoder),
    )
    stream.set_slate("")

    def measure_duration_s(function: Callable[[], object]) -> float:
        start_s = time.perf_counter()
        function()
        return time.perf_counter() - start_s

    def run_unit(image: Array | None = None, text_token_count: int = 0) -> None:
        stream.open_unit(audio_encoder.encode(audio), None if image is None else model.encode_image(image))
        for _ in range(text_token_count):
            stream.feed_tokens([0])
        stream.close_unit([model.controls.listen])

    embeddings = np.zeros((MAX_STEP_TOKENS - 1, THINKER_SIZES["hidden_size"]), np.float32)
    token_s = measure_duration_s(lambda: stream.open_unit(embeddings)) / MAX_STEP_TOKENS
    stream.window.clear()
    # Touch the KV cache so that its pages are resident.
    stream.graph.cache[..., : stream.window.length + LISTENING_TOKENS * WINDOW_UNITS, :] += 0
    for _ in range(WINDOW_UNITS + 1):  # the cache's contents do not affect the timing
        stream.window.advance(LISTENING_TOKENS)
        stream.window.close_unit()
    eviction_s, prefill_s = (
        measure_duration_s(lambda: stream.window.evict_to_fit(0)),
        token_s * LISTENING_TOKENS * WINDOW_UNITS,
    )
    print("The real sizes, with a full window")
    print(f"  a listening unit: {np.median([measure_duration_s(run_unit) for _ in range(5)]):.2f} s")
    speaking_s = np.median([measure_duration_s(lambda: run_unit(text_token_count=9)) for _ in range(3)])
    print(f"  a speaking unit: {speaking_s:.2f} s")
    frame_s = measure_duration_s(lambda: run_unit(np.zeros((480, 640, 3), np.uint8)))
    print(f"  a listening unit with a frame: {frame_s:.2f} s")
    print(f"  an eviction: {1000 * eviction_s:.0f} ms; a full prefill at the best rate: {prefill_s:.0f} s")
    print(f"  resident: {psutil.Process().memory_info().rss / 1e9:.1f} GB")


def _write_checkpoint(reference_directory: Path, output_directory: Path) -> None:
    ignore_weights = shutil.ignore_patterns("*.safetensors", "*.pt")
    shutil.copytree(
        reference_directory / "tiny", output_directory, ignore=ignore_weights, copy_function=shutil.copyfile
    )
    shapes = json.loads((reference_directory / "real_tensors.json").read_bytes())
    config = json.loads((path := output_directory / "thinker/config.json").read_bytes()) | THINKER_SIZES
    config["audio_config"] |= AUDIO_SIZES
    config["vision_config"]["num_attention_heads"] = 16
    path.write_text(json.dumps(config))
    config = json.loads((path := output_directory / "talker/talker_config.json").read_bytes())
    config["tts_config"] |= TALKER_SIZES
    path.write_text(json.dumps(config))
    talker = {name: entry for name, entry in shapes["model"].items() if name.startswith("tts.")}
    save_file(dict(_generate_tensors(talker)), output_directory / "talker/model.safetensors")
    tensors, shard_index = (
        _generate_tensors({name: entry for name, entry in shapes["model"].items() if name not in talker}),
        0,
    )
    while shard := dict(islice(tensors, 12)):
        save_file(
            shard, output_directory / f"thinker/model-{(shard_index := shard_index + 1):05}.safetensors"
        )
    for file_name in "flow.pt", "hift.pt":
        state = {
            name: torch.tensor(tensor.astype(np.float32))
            for name, tensor in _generate_tensors(shapes[file_name])
        }
        torch.save(state, output_directory / "talker/assets/token2wav" / file_name)


def _generate_tensors(shapes: dict[str, Any]) -> Iterator[tuple[str, Array]]:
    """Yield random tensors from one pool, scaled so that quantization error does not grow from layer to layer."""
    rng = np.random.default_rng(0)
    pool = rng.standard_normal(10_000_019)
    for pattern, entry in shapes.items():
        shape = entry["shape"]
        scale = 1 if "emb" in pattern and "proj" not in pattern else 0.3 / np.sqrt(np.prod(shape[1:]))
        is_norm_weight = len(shape) == 1 and not pattern.endswith("bias")
        values = (1 + 0.02 * pool if is_norm_weight else (0.02 if len(shape) == 1 else scale) * pool).astype(
            ml_dtypes.bfloat16
        )
        for index in range(entry["count"]):
            yield pattern.format(i=index), np.resize(np.roll(values, rng.integers(len(pool))), shape)
