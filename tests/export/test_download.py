"""Downloads from a local server that implements the Hugging Face endpoints for one file."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

COMMIT = "a" * 40
CONTENT = b'{"model_type": "bert"}'
DOWNLOAD_SCRIPT = """
from rich.progress import Progress
from duplexrt.bundles.profile import load_profile
from duplexrt_export.checkpoints.download import download_model

source = download_model("retriever", "owner/model", load_profile("default"), Progress(disable=True))
print((source.path / "config.json").read_text())
"""


class FakeHubHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_HEAD(self):
        self.send_headers(CONTENT)

    def do_GET(self):
        if "/tree/" in self.path:
            entries = [{"type": "file", "path": "config.json", "size": len(CONTENT), "oid": "b" * 40}]
            body = json.dumps(entries).encode()
        elif self.path.startswith("/api/"):
            info = {"id": "owner/model", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}
            body = json.dumps(info).encode()
        else:
            body = CONTENT
        self.send_headers(body)
        self.wfile.write(body)

    def send_headers(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{"b" * 40}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()


@pytest.fixture
def hub_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_model_succeeds_with_huge_timeouts_in_environment(hub_url, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": hub_url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000000",
        "no_proxy": "127.0.0.1",
    }
    result = subprocess.run([sys.executable, "-c", DOWNLOAD_SCRIPT], env=environment, capture_output=True)
    assert result.stdout.strip() == CONTENT, result.stderr.decode()
