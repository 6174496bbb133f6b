import threading
from contextlib import closing, suppress

import espeakng_loader
import psutil
import pytest
from helpers.harness import make_silence, run_conversation

from duplexrt import DuplexError
from duplexrt.text import phonemizer as phonemizer_module
from duplexrt.text.phonemizer import Phonemizer


def get_espeak_process(phonemizer):
    return psutil.Process(phonemizer._process._process.pid)


def join_probe_threads():
    for thread in threading.enumerate():
        if thread.name == "duplexrt-espeak-probe":
            thread.join()


@pytest.fixture
def phonemizer():
    with closing(Phonemizer("en-us")) as phonemizer:
        yield phonemizer


def test_phonemizer_restarts_killed_process(phonemizer):
    expected = phonemizer.phonemize_words("Hello there.")
    for _ in range(2):
        get_espeak_process(phonemizer).kill()
        assert phonemizer.phonemize_words("Hello there.") == expected
        assert phonemizer.check_health()


def test_phonemizer_replaces_hung_process(phonemizer, monkeypatch):
    def restore_timeout_and_get_path(get_path=espeakng_loader.get_data_path):
        monkeypatch.undo()  # the replacement process gets the default timeout
        return get_path()

    expected = phonemizer.phonemize_words("Hello.")
    (hung_process := get_espeak_process(phonemizer)).suspend()
    monkeypatch.setattr(phonemizer_module, "RESPONSE_TIMEOUT_S", 0.05)
    monkeypatch.setattr(espeakng_loader, "get_data_path", restore_timeout_and_get_path)
    assert phonemizer.phonemize_words("Hello.") == expected
    assert not hung_process.is_running()


def test_phonemizer_is_unhealthy_until_restart_succeeds(phonemizer, monkeypatch, tmp_path):
    monkeypatch.setattr(espeakng_loader, "get_library_path", lambda: str(tmp_path / "missing.so"))
    get_espeak_process(phonemizer).kill()
    with pytest.raises(DuplexError, match="failed after a restart"):
        phonemizer.phonemize_words("Hello.")
    assert not phonemizer.check_health()
    join_probe_threads()
    monkeypatch.undo()
    assert not phonemizer.check_health()
    join_probe_threads()
    assert phonemizer.check_health()


@pytest.mark.slow
async def test_assistant_survives_killed_espeak_and_is_unhealthy_only_if_restart_fails(
    assistant, monkeypatch, tmp_path
):
    def kill_espeak_processes():
        for process in psutil.Process().children():
            with suppress(psutil.Error):
                if any(argument.endswith("espeak_process.py") for argument in process.cmdline()):
                    process.kill()

    async def speak_reply():
        harness = await run_conversation(assistant, make_silence(0.1), initial_reply="Hello.")
        assert harness.has_spoken("Hello") and assistant.healthy

    kill_espeak_processes()
    await speak_reply()
    with monkeypatch.context() as patch:
        patch.setattr(espeakng_loader, "get_library_path", lambda: str(tmp_path / "missing.so"))
        kill_espeak_processes()
        with pytest.raises(DuplexError, match="eSpeak NG"):
            await speak_reply()
        assert not assistant.healthy
        join_probe_threads()
    await speak_reply()
