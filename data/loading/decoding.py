"""Decoding in worker processes, since threads would queue for the interpreter's lock. As a program, this is one.

A worker imports neither torch nor the shards. A thread of the rank reads images for it, sends them over a socket, and
receives their pixels in one call, straight into the batch.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import Failed, TaxoscopeError
from ...processes import stop_signals_held
from ..ids import Ids
from ..sources.images import Frame, to_square, undecodable

Read = Callable[[Ids], list[bytes]]
Cut = Frame | int  # an evaluation's frame, or the side of a square that the whole image is stretched to
_NOTE = 512  # bytes, in which a worker keeps the place of the image that it is decoding, and then any error
_BAD_IMAGE = 3  # a worker's exit status


class Decoding(NamedTuple):
    """Images that are on their way."""

    pixels: NDArray[np.uint8]  # (n, side, side, 3)
    aspects: NDArray[np.float64]  # width over height
    parts: list[Future[None]]

    def result(self) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
        for part in self.parts:
            part.result()
        return self.pixels, self.aspects


class _Worker:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._note, self._ids = os.memfd_create("note"), np.empty(0, np.int64)
        command = [sys.executable, "-P", "-m", __name__, str(self._note)]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        with theirs, stop_signals_held():  # a signal to the whole job must leave it to finish the step
            self.process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment, pass_fds=[self._note]
            )

    def last_words(self) -> tuple[int | None, str]:
        """Return the image that a dead worker was decoding, if any, and the error that it met."""
        place, _, reason = os.pread(self._note, _NOTE, 0).decode(errors="replace").strip().partition(" ")
        return int(self._ids[int(place)]) if place else None, reason

    def decode(self, cut: Cut, ids: Ids, stored: list[bytes], *results: np.ndarray) -> None:
        self._ids = ids
        with suppress(ConnectionError):
            self._socket.sendall(b"".join([json.dumps([cut, *map(len, stored)]).encode(), b"\n", *stored]))
            if all(self._receive(result.data.cast("B")) for result in results):
                return
        self.process.wait()

    def _receive(self, room: memoryview) -> bool:
        while room and (count := self._socket.recv_into(room, flags=socket.MSG_WAITALL)):
            room = room[count:]
        return not room

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self._socket.close()
        os.close(self._note)


class Decoders:
    """The workers start when first needed, and end with this object or with the process."""

    def __init__(self, count: int, name_of: Callable[[int], str] = "image {}".format) -> None:
        self._name_of = name_of
        self._count, self._threads = count, ThreadPoolExecutor(count, "decode")
        self._workers: list[_Worker] = []
        self._idle: SimpleQueue[_Worker] = SimpleQueue()

    def check(self) -> None:
        for worker in self._workers:
            if (status := worker.process.poll()) is not None:
                image, reason = worker.last_words()
                if status == _BAD_IMAGE and image is not None:
                    raise TaxoscopeError(undecodable(self._name_of(image), reason))
                cause = f"of {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
                place = "" if image is None else f" It was decoding {self._name_of(image)}."
                raise Failed(
                    f"A decoding process died {cause}.{place} If the machine ran out of memory, ask for more or lower "
                    "TAXOSCOPE_WORKERS. The same command resumes."
                )

    def _take(self) -> _Worker:
        with suppress(Empty):
            return self._idle.get_nowait()
        self._workers.append(worker := _Worker())
        weakref.finalize(self, worker.end)
        return worker

    def _decode(self, read: Read, ids: Ids, cut: Cut, *results: np.ndarray) -> None:
        stored, worker = read(ids), self._take()
        worker.decode(cut, ids, stored, *results)
        if worker.process.returncode is None:
            self._idle.put(worker)
        self.check()

    def start(self, read: Read, ids: Ids, cut: Cut) -> Decoding:
        """Returns at once, so that the workers go from one batch to the next without a pause."""
        self.check()
        side = cut.size if isinstance(cut, Frame) else cut
        pixels, aspects = np.empty((len(ids), side, side, 3), np.uint8), np.empty(len(ids))
        parts = zip(*(np.array_split(whole, self._count) for whole in (ids, pixels, aspects)), strict=True)
        jobs = [self._threads.submit(self._decode, read, part, cut, *results) for part, *results in parts if len(part)]
        return Decoding(pixels, aspects, jobs)


def _decode_all(stored: list[bytes], cut: Any, note: int) -> list[tuple[np.ndarray, float]]:
    def write_down(text: str) -> None:
        os.pwrite(note, text.encode(errors="replace").ljust(_NOTE), 0)

    decoded = []
    for place, image in enumerate(stored):
        write_down(str(place))
        try:
            decoded.append(to_square(image, cut) if isinstance(cut, int) else (Frame(*cut).cut(image), 1.0))
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many types on damaged files
            write_down(f"{place} {error}")
            sys.exit(_BAD_IMAGE)
    write_down("")
    return decoded


def _serve(rank: socket.socket, note: int) -> None:
    with suppress(ConnectionError), rank.makefile("rb") as requests:
        for request in requests:
            cut, *sizes = json.loads(request)
            stored = [requests.read(size) for size in sizes]
            if list(map(len, stored)) != sizes:  # the rank died while it sent them
                return
            for part in zip(*_decode_all(stored, cut, note), strict=True):
                rank.sendall(np.stack(part).data)


if __name__ == "__main__":
    _serve(socket.socket(fileno=0), int(sys.argv[1]))
