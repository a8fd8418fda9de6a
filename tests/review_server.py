"""`taxoscope review` as a process of its own."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import requests
from helpers import TAXOSCOPE, wait_until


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

    def sizes(self):
        return {category["name"]: category["size"] for category in self.get("overview")["categories"]}

    def update(self):
        self.get("update", {})
        wait_until(lambda: not self.get("overview")["update"]["running"], pause=0.3)
        assert not (state := self.get("overview"))["update"]["failed"], state["update"]
        return state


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
