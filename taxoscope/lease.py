"""A lock that asks nothing of a file system but to create a file exclusively.

`flock` is missing on some network mounts, and on others it silently covers one node only. So the lock is a file that
exists while it is held. It names its holder, who touches it every second and never keeps it open, since NFS cannot
delete an open file. A holder on this machine is looked up, and one elsewhere is judged by that heartbeat.
"""

import errno
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from .errors import TaxoscopeError

BEAT = 1.0  # seconds between a holder's touches
EXPIRY = 60.0  # seconds without one, after which a holder that cannot be looked up counts as dead
_LEAST_BEATS = 3  # that are watched for, however old the file is, since the nodes' clocks may differ
_HEADING = "taxoscope-lock"
_EXITING = 4  # the kernel's flag on a process that has begun to end, which takes seconds if it has much memory


class _Sighting(NamedTuple):
    claim: str
    inode: int
    touched: float


def _machine() -> str:
    """Return a name that only those processes share which can look each other up. Cloned machines share a boot."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{quote(socket.gethostname())}/{boot}/{os.stat('/proc/self/ns/pid').st_ino}/{os.getuid()}"


def _birth(pid: str) -> str | None:
    """Return when a living process began, which tells it from a later one with its number."""
    try:
        fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] in (b"Z", b"X") or int(fields[6]) & _EXITING else fields[19].decode()


def _look(path: Path) -> _Sighting | None:
    """Read the lock, if there is one. Opening a file is what makes NFS ask its server."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            claim, status = os.read(descriptor, 1024), os.fstat(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        raise
    return _Sighting(claim.decode(errors="replace"), status.st_ino, status.st_mtime)


def _create(path: Path) -> str | None:
    """Return the claim that was written, or None if the lock exists."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        return None
    try:
        with open(descriptor, "w") as file:
            pid = str(os.getpid())
            claim = f"{_HEADING} {_machine()} {pid} {_birth(pid)} {os.fstat(descriptor).st_ino} {uuid.uuid4().hex}\n"
            file.write(claim)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return claim


def _is_held(path: Path, seen: _Sighting, watched: float) -> bool | None:
    """Say whether a lock that has not changed for `watched` seconds has a holder. None means that it is too soon."""
    old, words = time.time() - seen.touched > EXPIRY, seen.claim.split()
    if not seen.claim.strip("\0" + "0123456789"):  # it is being written, or a power cut or an earlier release left it
        return False if old or watched > _LEAST_BEATS * BEAT else None
    if len(words) != 6 or words[0] != _HEADING:
        raise TaxoscopeError(f"{path} is not Taxoscope's lock, and is in the way of it. Move it away.")
    _, machine, pid, birth, inode, _ = words
    if machine == _machine():
        if _birth(pid) != birth:
            return False
        if inode == str(seen.inode):  # otherwise the folder may be a copy of one that is in use
            return True
    return False if watched > (_LEAST_BEATS * BEAT if old else EXPIRY) else None


def _acquire(path: Path, busy: str | None) -> str:
    last, since, pause, told = None, 0.0, 0.002, False
    while (claim := _create(path)) is None:
        if (seen := _look(path)) is not None:
            beating = last is not None and seen != last and seen.claim == last.claim != ""
            if seen != last:
                last, since = seen, time.monotonic()
            held = beating or _is_held(path, seen, watched := time.monotonic() - since)
            if held and busy:
                raise TaxoscopeError(busy)
            if held is False:
                with locked(path.with_name(f"{path.name}.expired")):  # or two could each remove the other's new lock
                    if _look(path) == seen:
                        path.unlink(missing_ok=True)
                continue
            if held is None and not told and (told := watched > (_LEAST_BEATS + 1) * BEAT):
                print(f"The holder of {path} is silent. Waiting up to {EXPIRY:.0f} s for it.", file=sys.stderr)
        time.sleep(pause := min(2 * pause, BEAT / 10))
    return claim


def _is_ours(path: Path, claim: str) -> bool:
    return (seen := _look(path)) is not None and seen.claim == claim


def _beat(path: Path, claim: str, released: threading.Event) -> None:
    """Touch the lock until it is released. A process that has lost it to another must write nothing more.

    A lock that is merely gone may have been removed by its holder, with the folder that it was in. But if it went while
    this process was paused, another job may have taken it, done its work and left.
    """
    touched, removed = time.monotonic(), False
    while not released.wait(BEAT):
        with suppress(OSError):  # a file server may be away for a while
            if (seen := _look(path)) is not None and seen.claim == claim:
                os.utime(path)
                touched = time.monotonic()
            elif seen is None and (removed or time.monotonic() - touched < EXPIRY):
                removed = True
            elif not released.is_set():
                with suppress(OSError):  # nobody may be reading any more
                    print(f"Error: Another job took over {path}, so this one ends.", file=sys.stderr, flush=True)
                os._exit(1)


@contextmanager
def locked(path: Path, busy: str | None = None) -> Iterator[None]:
    """Hold the lock `path` against all threads, processes and nodes. Wait for it, or refuse with `busy`."""
    claim, released = _acquire(path, busy), threading.Event()
    try:
        threading.Thread(target=_beat, args=(path, claim, released), name="lease", daemon=True).start()
        yield
    finally:
        released.set()
        if _is_ours(path, claim):
            path.unlink(missing_ok=True)
