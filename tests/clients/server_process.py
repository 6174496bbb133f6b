"""Runs `duplexrt serve` as a subprocess, and provides a real-time fake microphone for its clients."""

import asyncio
import json
import re
import signal
import subprocess
import time

import httpx
from helpers.cli import CLI_COMMAND

from duplexrt.audio.resample import resample_audio
from duplexrt.utils.arrays import to_int16

LONG_FACT = (
    "The museum has three floors, with paintings on the first, sculpture on the second, and a small garden on "
    "the roof, where you can rest for as long as you like, and look at the river, before you leave."
)
SHORT_FACT = "We close at 9pm every day."
LONG_QUESTION = "Where are the paintings?"
SHORT_QUESTION = "What time do you close?"
CHUNK_BYTES = 960  # 20 ms at 24 kHz.


class ServerProcess:
    def __init__(self, directory, config_toml="", *arguments, **popen_options):
        config_path, self._log_path = directory / "config.toml", directory / "log"
        config_path.write_text(f"facts = {json.dumps([LONG_FACT, SHORT_FACT])}\n{config_toml}")
        self._command = [*CLI_COMMAND, "serve", "--config", config_path, *arguments]
        self._popen_options = popen_options
        self.port = 0  # A restart reuses the port of the first start.

    def __enter__(self):
        with self._log_path.open("a") as log_file:
            self.process = subprocess.Popen(
                [*self._command, "--port", str(self.port)],
                stdout=subprocess.PIPE,
                stderr=log_file,
                text=True,
                **self._popen_options,
            )
        match = re.search(r"(http\S+:(\d+))/", self.process.stdout.readline())
        assert match, self._log_path.read_text()
        self.url, self.port = match[1], int(match[2])
        self.realtime_url = self.url.replace("http", "ws") + "/v1/realtime"
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        self.process.communicate(timeout=60)
        assert self.process.returncode == 0
        assert not [record for record in self.log_records if record["type"] == "error"]

    @property
    def log_records(self):
        return [json.loads(line) for line in self._log_path.read_text().splitlines()]

    async def wait_until_idle(self):
        await wait_until(lambda: not httpx.get(f"{self.url}/health").json()["conversations"])


def encode_pcm(speech):
    """Convert 16 kHz floats to the Realtime protocol's 24 kHz 16-bit PCM."""
    return to_int16(resample_audio(speech, 16_000, 24_000)).tobytes()


async def wait_until(condition, timeout_s=30):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s
        await asyncio.sleep(0.02)


class FakeMicrophone:
    """Sends queued speech in real time, and silence when the queue is empty."""

    def __init__(self, send_chunk):
        self._send_chunk, self._queued_pcm = send_chunk, b""

    def queue_speech(self, speech):
        self._queued_pcm += encode_pcm(speech)

    async def __aenter__(self):
        self._task = asyncio.create_task(self._run())
        return self

    async def __aexit__(self, *_):
        assert self._task.cancel(), self._task.exception()

    async def _run(self):
        deadline_s = time.monotonic()
        while True:
            deadline_s += 0.02
            await asyncio.sleep(deadline_s - time.monotonic())
            chunk, self._queued_pcm = self._queued_pcm[:CHUNK_BYTES], self._queued_pcm[CHUNK_BYTES:]
            await self._send_chunk(chunk.ljust(CHUNK_BYTES, b"\0"))
