"""A stand-in for an engine with CDI or NVIDIA's runtime. It records the request to create a container."""

import json
import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler


@contextmanager
def recording_engine(socket_path, info):
    created = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.endswith("/version"):
                self.reply(200, {"ApiVersion": "1.50"})
            elif self.path.endswith("/info"):
                self.reply(200, info)
            else:
                self.reply(200, {"Id": "sha256:1", "Config": {"Env": ["NVIDIA_VISIBLE_DEVICES=all"]}})

        def do_POST(self):
            created.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.reply(500, {"message": "this engine only records"})

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with socketserver.ThreadingUnixStreamServer(str(socket_path), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield created
        finally:
            server.shutdown()
