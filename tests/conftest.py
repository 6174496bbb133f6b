import json
import os
import signal
from pathlib import Path

import pytest
from helpers.harness import open_assistant_sync
from hypothesis import settings

from duplexrt import Config
from duplexrt.audio.files import read_audio
from duplexrt.audio.resample import resample_audio
from duplexrt.bundles.profile import load_profile
from duplexrt.engines.onnx_runtime import OnnxRuntimeEngine
from duplexrt.models.piper import Piper
from duplexrt.pipelines.bundle_resolver import open_bundle
from duplexrt_tools.commands import export

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full-length", action="store_true", help="run each long test at its full size")


def pytest_configure(config):
    """Pin each xdist worker to its own cores, so that their inference threads do not contend."""
    # A background job ignores SIGINT, and its child processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if worker := getattr(config, "workerinput", None):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[int(worker["workerid"][2:]) % len(cores) :: worker["workercount"]])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign tests that share slow fixtures to one worker: by file, or by directory for families/ and gpu/."""
    for item in items:
        directory = item.path.parent
        if directory.name == "clients":
            item.add_marker(pytest.mark.real_time)
        elif directory.name in ("families", "gpu", "reference"):
            item.add_marker(pytest.mark.slow)
        is_directory_grouped = directory.name in ("families", "gpu")
        item.add_marker(pytest.mark.xdist_group(directory.name if is_directory_grouped else item.path.stem))


@pytest.fixture(scope="session")
def full_length(request):
    return request.config.getoption("--full-length")


@pytest.fixture(scope="session")
def shared_directory():
    """The directory of recordings and reference outputs, which is outside the repository."""
    if not (directory := os.environ.get("DUPLEXRT_SHARED")):
        pytest.skip("DUPLEXRT_SHARED is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def load_recordings(shared_directory):
    """A function that loads one directory of recordings as (16 kHz samples, manifest entry) pairs."""

    def load_directory(name):
        directory = shared_directory / "audio" / name
        entries = map(json.loads, (directory / "manifest.jsonl").read_text(encoding="utf-8").splitlines())
        return [(read_audio(directory / entry["file"], 16_000), entry) for entry in entries]

    return load_directory


@pytest.fixture(scope="session")
def soulx_directory(shared_directory):
    return shared_directory / "reference/soulx-duplug"


@pytest.fixture(scope="session")
def minimind_directory(shared_directory):
    return shared_directory / "reference/minimind-o"


@pytest.fixture(scope="session")
def gander_directory(shared_directory):
    return shared_directory / "reference/gander"


@pytest.fixture(scope="session")
def tiny_sources(soulx_directory, minimind_directory):
    return {
        "turn_state": soulx_directory / "pretrained_models",
        "omni": minimind_directory / "minimind-3o",
        "audio_encoder": minimind_directory / "model/SenseVoiceSmall",
        "recogniser": minimind_directory / "model/SenseVoiceSmall",
        "vision_encoder": minimind_directory / "model/siglip2-base-p32-256-ve",
        "codec": load_profile("minimind-o").models["codec"],
    }


@pytest.fixture(scope="session", autouse=True)
def deterministic_tts():
    """Disable Piper's sampling noise, so that a text always gives the same audio."""
    original_init = Piper.__init__

    def init_without_noise(tts, *arguments):
        original_init(tts, *arguments)
        tts.spec = tts.spec.make_deterministic()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Piper, "__init__", init_without_noise)
        yield


@pytest.fixture(scope="session")
def engine():
    return OnnxRuntimeEngine()


@pytest.fixture(scope="session")
def bundle():
    """The default profile with its real weights, exported into the user's cache on first use."""
    export.ensure_bundle(Config())
    return open_bundle(Config())


@pytest.fixture(scope="session")
def assistant(bundle):
    with open_assistant_sync(Config()) as assistant:
        yield assistant


@pytest.fixture(scope="session")
def synthesize_user(engine):
    """A function that synthesizes user speech at 16 kHz, deterministically and in a second voice."""
    tts = Piper(engine, export.ensure_voice_bundle("en_US-john-medium").get_model_directory("voice"))
    tts.spec = tts.spec.make_deterministic()
    return lambda text: resample_audio(tts.synthesize(text), tts.spec.rate_hz, 16_000)


@pytest.fixture
def record_metric(record_property):
    """A function that adds a measurement to the terminal summary."""
    return lambda text: record_property("metric", text)


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for _, text in report.user_properties:
            terminalreporter.write_line(text)
