"""Stands where `vllm` would, and plays back what a real one has answered. With REAL_VLLM it records that instead.

A line of the tape has a call's key and the events of its reply, less their prompt. `scripts/measure vllm` writes it.
"""

import hashlib
import http.client
import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

TAPE, REAL = Path(os.environ["TAPE"]), os.environ.get("REAL_VLLM")
SOCKET = sys.argv[sys.argv.index("--uds") + 1]
# These are the same in every event of a reply, or repeat the request.
UNRECORDED = {"id", "created", "model", "system_fingerprint", "prompt_token_ids"}
lock = threading.Lock()


def key(call):
    """It leaves out the grammar's text, since the worker checks what is played against its own."""
    held = [call["prompt"], call["max_tokens"], call["logprobs"], "structured_outputs" in call]
    return hashlib.sha256(json.dumps([*held, call.get("allowed_token_ids")]).encode()).hexdigest()[:16]


def tape():
    return {line["key"]: line for line in map(json.loads, TAPE.read_text().splitlines())}


def ask_real(method, path, body=None):
    connection = http.client.HTTPConnection("vllm")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(f"{SOCKET}.real")
    connection.request(method, path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    return response.status, response.read().decode()


def record(body):
    """A call that is repeated gets the same reply again, as it will from the tape."""
    status, text = ask_real("POST", "/v1/completions", body)
    assert status == 200, text
    *events, done = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
    assert done == "[DONE]"
    events = [
        json.loads(it, object_hook=lambda it: {k: v for k, v in it.items() if k not in UNRECORDED}) for it in events
    ]
    with TAPE.open("a") as file:
        print(json.dumps({"key": key(json.loads(body)), "events": events}, separators=(",", ":")), file=file)


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, text):
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        try:
            self.answer(*ask_real("GET", self.path) if REAL else (200, ""))
        except (FileNotFoundError, ConnectionRefusedError):
            self.answer(503, "")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        wanted = key(json.loads(body))
        with lock:
            if REAL and wanted not in tape():
                record(body)
            line = tape().get(wanted)
        if line:
            self.answer(200, "".join(f"data: {it}\n\n" for it in [*map(json.dumps, line["events"]), "[DONE]"]))
        else:
            self.answer(400, json.dumps({"error": {"message": "the tape lacks this call; run scripts/measure vllm"}}))


server = socketserver.ThreadingUnixStreamServer(SOCKET, Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
if REAL:
    real = subprocess.Popen([REAL, *(f"{it}.real" if it == SOCKET else it for it in sys.argv[1:])])
    signal.signal(signal.SIGTERM, lambda *_: real.terminate())
    sys.exit(real.wait())
signal.pause()
