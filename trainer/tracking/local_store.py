"""MLflow's SQLite store beside the runs: its address, taking turns at it, and what it needs when it has moved."""

import errno
import fcntl
import re
import sqlite3
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ...storage import locked

SQLITE = "sqlite:///"
DATABASE, ARTIFACTS = "mlflow.db", "mlartifacts"  # beside the run folders, by default


def store_uri(database: Path, options: str = "") -> str:
    return SQLITE + str(database.resolve()).replace("%", "%25").replace("?", "%3F") + options


def split_uri(uri: str) -> tuple[Path, str]:
    """The file, and any options such as `?timeout=30`."""
    path, *options = re.split(r"(?=\?\w+=[^/]*$)", uri.removeprefix(SQLITE), maxsplit=1)
    return Path(unquote(path)), "".join(options)


def turn_at(database: Path) -> AbstractContextManager[None]:
    """Hold the store against all other jobs, which SQLite's own locks do not do on many network file systems.

    Every connection must be opened and closed within the turn: that is when NFS passes on what a node has written.
    """
    database.parent.mkdir(parents=True, exist_ok=True)
    return locked(database.with_name(f".{database.name}.lock"))


def _can_lock(database: Path) -> bool:
    """Try it on another file, since closing the store would drop the locks that this process has on it."""
    with database.with_name(f".{DATABASE}.probe").open("a+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


def connect(database: Path, **options: Any) -> sqlite3.Connection:
    """Open the store during a turn. SQLite's locks, which keep `mlflow ui` out, are used wherever there are any."""
    address = database.absolute().as_uri() + ("" if _can_lock(database) else "?vfs=unix-none")
    connection: sqlite3.Connection = sqlite3.connect(address, **{"timeout": 60, **options, "uri": True})
    return connection


def follow_move(database: Path, experiment: str, location: str) -> None:
    """MLflow stores where an experiment's files are as an absolute `location`, and has no call that changes it."""
    here, there = database.parent / ARTIFACTS, Path(unquote(urlsplit(location).path))
    if not location.startswith("file:") or there.name != ARTIFACTS or there == here:
        return
    if there.exists() and not any((here / run.name).exists() for run in there.iterdir()):
        return  # the files stayed behind, or were put there on purpose
    names = {"id": experiment, "new": here.as_uri()}
    with closing(connect(database)) as connection, connection:
        connection.execute("UPDATE experiments SET artifact_location = :new WHERE experiment_id = :id", names)
        connection.execute(
            "UPDATE runs SET artifact_uri = :new || '/' || run_uuid || '/artifacts' "
            "WHERE experiment_id = :id AND artifact_uri LIKE '%/mlartifacts/' || run_uuid || '/artifacts'",
            names,
        )
