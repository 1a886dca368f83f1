"""A scripted OpenAI-compatible endpoint on loopback."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import patch

GOOD = {"geometry": "fixed", "intensity": "lung", "confidence": "high", "rationale": "Because."}


def said(content):
    return 200, json.dumps({"choices": [{"message": {"content": content}}]})


class Endpoint(HTTPServer):
    """`script` gives the status and body for each request's JSON."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.headers, self.script = [], [], lambda _: said(json.dumps(GOOD))
        self.retry_after = "0.001"
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.options = {"policy": "llm", "llm_url": self.url, "llm_model": "Tiny"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.headers.append(dict(self.headers))
        status, body = (
            self.server.script(self.server.requests[-1]) if self.path == "/v1/chat/completions" else (404, "")
        )
        self.send_response(status)
        self.send_header("Location", f"{self.server.url}/chat/completions")
        self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with patch.dict(os.environ, no_proxy="127.0.0.1"), Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
