"""Convert text to the IPA phonemes that Piper voices were trained on."""

import logging
import re
import select
import subprocess
import sys
import threading
import unicodedata
import weakref
from contextlib import suppress
from pathlib import Path

import espeakng_loader

from duplexrt.errors import DuplexError

RESPONSE_TIMEOUT_S = 30
logger = logging.getLogger("duplexrt")

_PHRASE = re.compile(r"(.+?)([,.;:!?]+(?=\s|$)|$)")
_FULLWIDTH_TO_ASCII = str.maketrans(
    {"。": ". ", "，": ", ", "、": ", ", "！": "! ", "？": "? ", "；": "; ", "：": ": "}
)
_LANGUAGE_SWITCH = re.compile(r"\([a-z-]+\)")


class _EspeakProcess:
    def __init__(self, voice: str) -> None:
        script_path = Path(__file__).with_name("espeak_process.py")
        arguments = [espeakng_loader.get_library_path(), espeakng_loader.get_data_path(), voice]
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", script_path, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # the parent process handles SIGINT
        )
        self.close = weakref.finalize(self, _terminate_process, self._process)

    def request_phonemes(self, text: str) -> str:
        """Return the phonemes of `text`. Raises OSError if the process has exited or does not respond."""
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        stdin.write(text.encode(errors="ignore") + b"\n")
        stdin.flush()
        poller = select.poll()
        poller.register(stdout, select.POLLIN)
        if not poller.poll(RESPONSE_TIMEOUT_S * 1000):
            raise TimeoutError(f"no response for {RESPONSE_TIMEOUT_S} s")
        if not (line := stdout.readline()).endswith(b"\n"):
            raise ChildProcessError("the process exited")
        return line.decode(errors="ignore").strip()


def _terminate_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


class Phonemizer:
    """A client of an eSpeak NG subprocess. A process that exits or hangs is replaced."""

    def __init__(self, espeak_voice: str) -> None:
        self._voice = espeak_voice
        self._lock = threading.Lock()
        self._process: _EspeakProcess | None = _EspeakProcess(espeak_voice)
        self._is_failing = False

    def close(self) -> None:
        with self._lock:
            self._stop_process()
            self._is_failing = False  # so that check_health starts no new process

    def check_health(self) -> bool:
        """Return False if the last request failed even after a restart. Never blocks.

        A failed check retries in the background, so health recovers without waiting for another reply.
        """
        is_failing = self._is_failing
        if is_failing and not self._lock.locked():
            threading.Thread(target=self._probe_process, name="duplexrt-espeak-probe", daemon=True).start()
        return not is_failing

    def phonemize_words(self, text: str) -> list[str]:
        """Return the phonemes of each word as eSpeak groups them, with the punctuation restored."""
        phrases = [
            self._phonemize_phrase(phrase) + punctuation[-1:]
            for phrase, punctuation in _PHRASE.findall(" ".join(text.translate(_FULLWIDTH_TO_ASCII).split()))
        ]
        return unicodedata.normalize("NFD", _LANGUAGE_SWITCH.sub("", " ".join(phrases))).split()

    def _phonemize_phrase(self, text: str) -> str:
        with self._lock:
            try:
                return self._send_request(text)
            except OSError as error:
                logger.warning("restarting eSpeak NG: %s", error)
            try:
                return self._send_request(text)
            except OSError as error:
                self._is_failing = True
                raise DuplexError(
                    f"eSpeak NG failed after a restart, or has no voice `{self._voice}`: {error}"
                ) from error

    def _probe_process(self) -> None:
        with self._lock, suppress(OSError):
            if self._is_failing:
                self._send_request("a")

    def _send_request(self, text: str) -> str:
        try:
            self._process = self._process or _EspeakProcess(self._voice)
            phonemes = self._process.request_phonemes(text)
        except OSError:
            self._stop_process()
            raise
        self._is_failing = False
        return phonemes

    def _stop_process(self) -> None:
        if self._process:
            self._process.close()
            self._process = None
