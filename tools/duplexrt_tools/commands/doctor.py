"""`duplexrt doctor`: checks the machine, the sound devices and every model, and prints a report."""

import os
import platform
import shutil
import subprocess
import threading
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from duplexrt import Config, DuplexError
from duplexrt.audio.devices import AudioDevices
from duplexrt.engines.factory import create_engine
from duplexrt.engines.gpu.device import open_gpu
from duplexrt.engines.ort_loader import check_offline_cpus
from duplexrt.pipelines.bundle_resolver import open_bundle
from duplexrt.utils.arrays import Floats
from duplexrt_tools import decoder_speed
from duplexrt_tools.model_probes import create_probes

MAX_RELATIVE_ERROR = 0.05
TIMED_STEPS = 5
SWEEP_S = 0.4
LISTEN_S = 1.5
MIN_ECHO_CORRELATION = 0.15


class CheckResult(NamedTuple):
    status: Literal["ok", "note", "FAIL"]
    subject: str
    detail: str


def run_doctor(config: Config, *, sound: bool, gguf_path: Path | None = None) -> bool:
    """Print every check, and return whether none failed."""
    sections: dict[str, Callable[[Config], Iterator[CheckResult]]] = {
        "machine": _check_machine,
        "packages": _check_packages,
        "GPU": _check_gpu,
        "sound": _check_audio_devices,
        "models": _check_models,
        "decoder": partial(_compare_decoders, gguf_path=gguf_path),
    }
    if not sound:
        del sections["sound"]
    failure_count = 0
    for name, check_section in sections.items():
        for status, subject, detail in _report_exceptions(name, check_section(config)):
            print(f"{status:<5} {subject:<16} {detail.replace(str(Path.home()), '~')}", flush=True)
            failure_count += status == "FAIL"
    return failure_count == 0


def get_power_mode() -> str:
    """Return a Jetson's nvpmodel mode, or an empty string on other machines."""
    if not shutil.which("nvpmodel"):
        return ""
    return " ".join(subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True).stdout.split())


def _report_exceptions(section_name: str, results: Iterator[CheckResult]) -> Iterator[CheckResult]:
    try:
        yield from results
    except Exception as error:  # An unexpected exception must not cut the report short.
        yield CheckResult("FAIL", section_name, str(error) if isinstance(error, DuplexError) else repr(error))


def _check_machine(_: Config) -> Iterator[CheckResult]:
    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    board = _read_first_line(Path("/proc/device-tree/model")) or platform.machine()
    yield CheckResult("ok", "board", f"{board}, {len(os.sched_getaffinity(0))} cores, {memory_gb:.1f} GB")
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    yield CheckResult(
        "ok", "system", f"{system}, Linux {platform.release()}, Python {platform.python_version()}"
    )
    if release := _read_first_line(Path("/etc/nv_tegra_release")):
        yield CheckResult("ok", "Jetson Linux", release.removeprefix("# "))
    power_mode = get_power_mode()
    if "MAXN" in power_mode:
        yield CheckResult("ok", "power mode", power_mode)
    elif power_mode:
        yield CheckResult("note", "power mode", f"{power_mode}; see docs/jetson.md")
    check_offline_cpus()


def _check_packages(_: Config) -> Iterator[CheckResult]:
    prefixes = ("duplexrt", "numpy", "onnxruntime", "tensorrt", "cupy", "pyaudio")
    versions = {
        (distribution.name or "").lower().replace("_", "-"): distribution.version
        for distribution in metadata.distributions()
    }
    packages = [
        f"{name} {version}" for name, version in sorted(versions.items()) if name.startswith(prefixes)
    ]
    yield CheckResult("ok", "packages", ", ".join(packages))
    if {"onnxruntime", "onnxruntime-gpu"} <= versions.keys():
        yield CheckResult(
            "FAIL",
            "onnxruntime",
            "onnxruntime and onnxruntime-gpu overwrite each other; uninstall both, then install one",
        )


def _check_gpu(config: Config) -> Iterator[CheckResult]:
    try:
        gpu = open_gpu()
    except DuplexError as error:
        yield CheckResult("note" if config.devices.compute in (None, "cpu") else "FAIL", "GPU", str(error))
    else:
        runtime = gpu.cupy.cuda.runtime
        free_bytes, total_bytes = runtime.memGetInfo()
        versions = f"CUDA driver {runtime.driverGetVersion()}, runtime {runtime.runtimeGetVersion()}"
        memory = f"{free_bytes / 1e9:.1f} of {total_bytes / 1e9:.1f} GB free"
        yield CheckResult("ok", "GPU", f"{gpu.name}, {versions}, {memory}")


def _check_audio_devices(config: Config) -> Iterator[CheckResult]:
    with AudioDevices(config.devices) as devices:
        yield CheckResult("ok", "sound", f"{devices.description} at {devices.rate_hz} Hz")
        times_s = np.arange(round(SWEEP_S * devices.rate_hz)) / devices.rate_hz
        sweep = 0.25 * np.hanning(len(times_s)) * np.sin(2 * np.pi * (300 + 4000 * times_s) * times_s)
        recording = _play_and_record(devices, sweep.astype(np.float32))
    if not recording.any():
        yield CheckResult(
            "FAIL",
            "microphone",
            "it is silent: every sample was zero. Unmute it in `alsamixer`, or set `devices.microphone` to another "
            "(a Jetson's APE card has no input). If it has a noise gate, speak during this check",
        )
        return
    fft_size = 2 * len(recording)
    spectrum = np.fft.rfft(recording, fft_size) * np.fft.rfft(sweep, fft_size).conj()
    correlation = np.abs(np.fft.irfft(spectrum))[: len(recording)]
    delay_samples = int(correlation.argmax())
    echo = recording[delay_samples:][: len(sweep)]
    if correlation[delay_samples] < MIN_ECHO_CORRELATION * np.linalg.norm(sweep) * np.linalg.norm(echo):
        yield CheckResult(
            "note",
            "echo",
            "no speaker audio reaches the microphone: a headset is in use, or the volume is too low",
        )
    else:
        yield CheckResult(
            "ok", "echo", f"{1000 * delay_samples / devices.rate_hz:.0f} ms from speaker to microphone"
        )


def _play_and_record(devices: AudioDevices, audio: Floats) -> Floats:
    """Return LISTEN_S of microphone input, starting when `audio` is passed to the speaker."""
    lead_in_samples = devices.rate_hz // 2
    playback = np.pad(audio, (lead_in_samples, round(LISTEN_S * devices.rate_hz) - len(audio)))
    recording, position, is_done = np.zeros_like(playback), 0, threading.Event()

    def exchange_block(microphone: Floats) -> Floats:
        nonlocal position
        block = slice(position, position := position + len(microphone))
        if position > len(playback):
            is_done.set()
            return np.zeros_like(microphone)
        recording[block] = microphone
        return playback[block]

    with devices.open_streams(exchange_block):
        if not is_done.wait(4 * LISTEN_S):
            raise DuplexError("no audio is flowing; another program may hold the device")
    return recording[lead_in_samples:]


def _check_models(config: Config) -> Iterator[CheckResult]:
    bundle = open_bundle(config)
    target, threads = bundle.manifest.target, config.devices.threads
    yield CheckResult("ok", "bundle", f"{bundle.directory}, for {target}")
    engine = create_engine(target, threads)
    cpu_outputs = {}
    if target != "cpu":
        cpu_outputs = {
            probe.name: probe.run_step() for probe in create_probes(create_engine("cpu", threads), bundle)
        }
    for name, step_description, graph, run_step in create_probes(engine, bundle):
        run_step()
        step_ms = 1000 * np.median(timeit.repeat(run_step, number=1, repeat=TIMED_STEPS))
        output = run_step()  # By now a decode step replays its CUDA graph.
        detail, is_correct = (
            f"{graph.device}, {step_ms:.1f} ms for {step_description}",
            np.isfinite(output).all(),
        )
        if name in cpu_outputs:
            error = np.linalg.norm(output - cpu_outputs[name]) / np.linalg.norm(cpu_outputs[name])
            detail, is_correct = f"{detail}, {error:.2%} from the CPU's result", error <= MAX_RELATIVE_ERROR
        if is_correct:
            yield CheckResult("ok", name, detail)
        else:
            yield CheckResult(
                "FAIL", name, f"{detail}; delete the cached engines, and report it if it persists"
            )


def _compare_decoders(config: Config, gguf_path: Path | None) -> Iterator[CheckResult]:
    bundle = open_bundle(config)
    if decoder_speed.MODEL_NAME not in bundle.manifest.models:
        return
    bundles, missing_targets = decoder_speed.find_decoder_bundles(config, bundle)
    speeds = [decoder_speed.measure_decoder(candidate, config.devices.threads) for candidate in bundles]
    yield from (CheckResult("ok", "decoder", str(speed)) for speed in speeds)
    for target in missing_targets:
        yield CheckResult(
            "note", "decoder", f"{target}: not timed; `duplexrt export --target {target}` adds it"
        )
    if gguf_path:
        for speed in decoder_speed.measure_llama_cpp(gguf_path):
            speeds.append(speed)
            yield CheckResult("ok", "decoder", str(speed))
    elif shutil.which("llama-bench"):
        yield CheckResult("note", "decoder", "llama.cpp: not timed; pass the same model as `--gguf FILE`")
    if len(speeds) > 1:
        yield CheckResult("ok", "fastest decoder", min(speeds, key=lambda speed: speed.token_duration_s).form)


def _read_first_line(path: Path) -> str:
    return path.read_text(errors="replace").partition("\n")[0].strip("\0") if path.exists() else ""
