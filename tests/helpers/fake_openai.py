"""A scripted LLM endpoint on loopback, for OpenAI's Chat Completions and Responses APIs."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeOpenAiHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        models = [{"id": model_id} for model_id in self.server.model_ids]
        self.send_chunks(200, [json.dumps({"data": models}).encode()])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"key": self.headers["Authorization"]})
        response = self.server.script(body)
        if isinstance(response, tuple):
            self.send_chunks(*response)
        else:
            self.send_chunks(200, response)

    def send_chunks(self, status, chunks, headers=None):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Type": "text/event-stream"} | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in chunks:
                self.wfile.write(
                    chunk if isinstance(chunk, bytes) else f"data: {json.dumps(chunk)}\n\n".encode()
                )

    def log_message(self, *_):
        pass


@contextmanager
def serve_fake_openai():
    """Yield the server. Its `script` maps a request body to chunks, or to `(status, chunks[, headers])`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeOpenAiHandler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.model_ids = ["llama3", "second"]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def make_delta_chunk(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def make_text_response(text):
    return [
        *(make_delta_chunk(content=text[start : start + 4]) for start in range(0, len(text), 4)),
        make_delta_chunk("stop"),
    ]


def make_tool_call_response(name, **arguments):
    text = json.dumps(arguments)
    first_delta = {"index": 0, "id": "a", "function": {"name": name, "arguments": text[:3]}}
    second_delta = {"index": 0, "function": {"arguments": text[3:]}}
    return [
        make_delta_chunk(tool_calls=[first_delta]),
        make_delta_chunk(tool_calls=[second_delta]),
        make_delta_chunk("tool_calls"),
        b"data: [DONE]\n\n",
    ]
