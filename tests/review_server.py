"""`taxoscope review` as a process of its own."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import requests
from helpers import TAXOSCOPE


class Client:
    def __init__(self, address, process):
        self.address, self.process, self.session = address, process, requests.Session()
        self.base, _, self.token = address.partition("?token=")
        self.session.trust_env = False

    def request(self, path, body=None, headers=None, **query):
        options = {"params": {"token": self.token} | query, "json": body, "headers": headers}
        return self.session.request("GET" if body is None else "POST", self.base + path, **options)

    def get(self, path, body=None, **query):
        response = self.request(path, body, **query)
        assert response.ok, response.text
        return response.json()

    def act(self, kind, **details):
        return self.get("action", {"kind": kind, "stamp": self.get("overview")["stamp"], **details})


@contextmanager
def serving(run, *words):
    """Leaving the block kills it without warning."""
    with subprocess.Popen(
        [*TAXOSCOPE, "review", run, *words], stdout=subprocess.PIPE, start_new_session=True
    ) as server:
        try:
            yield Client(server.stdout.readline().decode().strip(), server)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
