"""Being one rank. As a program, this is what `local` starts."""

import json
import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from ..errors import TaxoscopeError, explain
from ..processes import collect_seldom, die_with, leave
from ..trainer.config import validate
from ..trainer.job import Job, prepare
from .environment import meeting_place
from .signals import handling


def be_rank(job: Job, store_file: Path | None = None) -> None:
    heard: list[int] = []
    with handling(heard.append):
        # Everything is imported before the process group exists, or its threads can outlive it.
        from torch.distributed import FileStore

        from ..trainer.group import join
        from ..trainer.rehearsal import rehearse
        from ..trainer.training import train

        store = FileStore(str(store_file), -1) if store_file else meeting_place(job.run.folder)
        with join(store) as group:
            if job.dry:
                rehearse(job, group)
            else:
                train(job, group, lambda: bool(heard))


def main(folder: Path) -> NoReturn:
    """Train as `folder/job.json` says, and send any error to the parent, which reports one for all."""
    order = json.loads((folder / "job.json").read_text())
    die_with(order["parent"])
    collect_seldom()
    try:
        config, ranks = validate(order["config"]), int(os.environ["WORLD_SIZE"])
        be_rank(prepare(config, order["data"], Path(order["run"]), ranks)._replace(dry=order["dry"]), folder / "store")
    except Exception as error:
        known = explain(error) if isinstance(error, OSError) else error
        expected = isinstance(known, TaxoscopeError)
        status = getattr(known, "status", 1) if expected else 1
        message = str(known) if expected else f"Rank {os.environ['RANK']} failed.\n{traceback.format_exc()}"
        report = {"status": status, "message": message, "expected": expected}
        os.write(order["reports"], json.dumps(report).encode() + b"\n")
        leave(status)
    leave(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
