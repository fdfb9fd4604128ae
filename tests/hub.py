"""As much of the Hugging Face hub as Rouse asks for, with one folder as every repository."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def run_hub(host, port, folder, token):
    """Gives its address. It answers only those who have the token."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    tree = [
        {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for name, content in files.items()
    ]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.dumps(tree).encode() if "/tree/" in self.path else files[self.path.rsplit("/", 1)[1]]
            code = 200
            if self.headers["Authorization"] != f"Bearer {token}":
                code, body = 401, b""
            elif wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                code, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
            self.send_response(code)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", "c" * 40)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer((host, port), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://{host}:{server.server_port}"
        finally:
            server.shutdown()
