"""Real servers on loopback, started as a user starts them."""

import json
import os
import re
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import cached_property

import httpx2 as httpx

from processes import PLAIT, TIMEOUT

_CLIENT = {"api_key": "none", "max_retries": 0, "timeout": TIMEOUT, "_strict_response_validation": True}


class Server:
    """`url` has no slash at its end, and `name` is what requests call the model."""

    def __init__(self, process, errors):
        self.process, self._errors = process, errors
        deadline = time.monotonic() + TIMEOUT
        while not (ready := re.search(r"^Serving (.+) at (\S+)\n", self.log(), re.MULTILINE)):
            assert process.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.02)
        self.name, self.url = ready.groups()
        self.port = int(self.url.rpartition(":")[2])

    def log(self):
        """All that it has written."""
        return os.pread(self._errors.fileno(), 1 << 20, 0).decode()

    @cached_property
    def http(self):
        return httpx.Client(base_url=self.url, timeout=TIMEOUT, trust_env=False, verify=False)

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", **_CLIENT)

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, **_CLIENT)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), TIMEOUT)

    def send(self, path, body):
        """A connection that has sent a request, and from which nothing has been read."""
        connection, data = self.connect(), json.dumps(body).encode()
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
        )
        return connection

    def metric(self, name):
        return float(re.search(rf"^{name} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)[1])

    def load(self):
        """How many sequences run or wait."""
        return self.metric("plait_running_sequences") + self.metric("plait_waiting_sequences")


@contextmanager
def serving(model, *flags, env=None, launcher=(), command=("serve",)):
    """Run `plait serve` on a free port."""
    command = [*launcher, *PLAIT, *command, str(model), "--port", "0", *map(str, flags)]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdout=errors, stderr=errors, env=os.environ | (env or {})) as process,
    ):
        try:
            yield Server(process, errors)
        finally:
            process.kill()
