"""Debian's docker-registry, on loopback. It is unpacked, not installed, so that no service starts."""

import json
import socket
import subprocess
from contextlib import contextmanager

import bcrypt

from tests.support.kit import free_port, wait_for


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running_registry(folder, login=False):
    """With `login`, only for ci with the password tiger."""
    folder.mkdir()
    download = "apt-get download docker-registry"
    unpack = f"{download} || {{ apt-get update; {download}; }}; dpkg -x *.deb ."
    subprocess.run(unpack, shell=True, cwd=folder, check=True, capture_output=True)
    port = free_port()
    storage = {"filesystem": {"rootdirectory": "data"}}
    settings = {"version": "0.1", "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}}
    if login:
        (folder / "users").write_text(f"ci:{bcrypt.hashpw(b'tiger', bcrypt.gensalt(4)).decode()}\n")
        settings["auth"] = {"htpasswd": {"realm": "test", "path": "users"}}
    (folder / "config.yml").write_text(json.dumps(settings))
    command = [folder / "usr/bin/docker-registry", "serve", "config.yml"]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            wait_for(lambda: is_listening(port))
            yield f"127.0.0.1:{port}/ci"
        finally:
            server.kill()
