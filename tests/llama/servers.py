"""Starting a server on loopback, and asking it."""

import contextlib
import json
import os
import socket
import subprocess
import time
from http.client import HTTPConnection


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def request(port, path, body=None):
    """The status and the reply."""
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)


def ask(port, path, body):
    status, reply = request(port, path, body)
    assert status == 200, reply
    return reply


def is_ready(port, path):
    try:
        return request(port, path)[0] == 200
    except ConnectionError:
        return False


@contextlib.contextmanager
def serving(command, health, log, **variables):
    """Waits until the port and path in `health` answer. The server must end well on SIGTERM."""
    with log.open("w") as output:
        server = subprocess.Popen(
            list(map(str, command)), env=os.environ | variables, stdout=output, stderr=output
        )
    try:
        while not is_ready(*health):
            assert server.poll() is None, log.read_text()[-3000:]
            time.sleep(0.1)
        yield
    finally:
        server.terminate()
        status = server.wait()
    assert status == 0, log.read_text()[-3000:]
