"""Servers on this machine's loopback."""

import socket
import subprocess
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from tests.support.kit import wait_for


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def running(argv, port, **options):
    def listens():
        assert program.poll() is None, "the server has ended"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(argv, **options) as program:
        try:
            wait_for(listens, 120)
            yield f"http://127.0.0.1:{port}"
        finally:
            program.kill()
