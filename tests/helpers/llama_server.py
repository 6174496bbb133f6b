"""Runs llama.cpp's server on the default profile's LLM, as a real OpenAI-compatible chat endpoint."""

import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from brain.peers import find_free_port, require_program
from gguf_file import write_gguf

from duplexrt import Config
from duplexrt.bundles.profile import load_profile
from duplexrt.pipelines.bundle_resolver import get_model_sources
from duplexrt_export.job import CHECKPOINT_FILES
from helpers.cli import wait_until


@contextmanager
def run_llama_server(directory, *arguments):
    """Convert the LLM to a GGUF file in `directory` and serve it on loopback. Yields the endpoint's URL."""

    def is_server_ready():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200

    server_path, repository = require_program("llama-server"), get_model_sources(Config())["language_model"]
    checkpoint_directory = huggingface_hub.snapshot_download(
        repository, revision=load_profile("default").revisions[repository], allow_patterns=CHECKPOINT_FILES
    )
    write_gguf(Path(checkpoint_directory), model_path := directory / "model.gguf")
    port = find_free_port()
    command = [server_path, "-m", model_path, *f"--port {port} -c 2048 -t 1 --temp 0".split(), *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(is_server_ready)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()
            model_path.unlink()
