"""Serving the page to its own user alone."""

import re
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import uvicorn
from fastapi import Request
from fastapi.responses import PlainTextResponse, Response

from ...console import say
from ...errors import TaxoscopeError
from ...inference.report.templates import render
from ...records.rounds import DiscoveryRun
from .routes import make_app
from .session import ReviewSession

HOST = "127.0.0.1"
MOST_BYTES = 2**24  # of a request
_SCRIPTS = ("shared.js", "client.js", "dialogs.js", "grid.js", "questions.js", "review.js")
_HEADERS = {"X-Frame-Options": "DENY", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin"}


def refusal(request: Request, token: str) -> str | None:
    """Any port passes, since a tunnel may use another. Other users of the machine lack the token."""
    host = request.headers.get("host", "")
    if not re.fullmatch(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", host):
        return "This page answers only at 127.0.0.1 or localhost. From another machine, use an SSH tunnel."
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return "Another site may not use this page."
    if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
        return "Open the whole address that `taxoscope review` printed last, with its token."
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        return f"That request is over the limit of {MOST_BYTES:,} bytes."
    return None


def _listening(port: int) -> socket.socket:
    if not 0 <= port < 2**16:
        raise TaxoscopeError(f"--port is {port}. Give a number from 1024 to 65535.")
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise TaxoscopeError(
            f"Port {port} is busy or not allowed ({error.strerror}). Give another --port, or leave it out."
        ) from None


def serve(run: DiscoveryRun, photos: str | Path | None, port: int) -> None:
    """Until it is interrupted."""
    with _listening(port) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        session, token = ReviewSession(run, photos), secrets.token_urlsafe(24)
        app = make_app(session, render("review.html", _SCRIPTS, Path(__file__).with_name("page")))

        @app.middleware("http")
        async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
            response = PlainTextResponse(why, 403) if (why := refusal(request, token)) else await answer(request)
            response.headers.update(_HEADERS)
            response.headers.setdefault("Cache-Control", "no-store")
            return response

        print(f"http://{HOST}:{listener.getsockname()[1]}/?token={token}", flush=True)
        say("Open that address in a browser. Every action is saved at once. Ctrl-C stops the server.")
        with suppress(KeyboardInterrupt):
            uvicorn.Server(uvicorn.Config(app, log_level="warning", proxy_headers=False, ws="none")).run([listener])
