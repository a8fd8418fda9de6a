"""Ranks that are forked from a process which has already imported torch, since importing is most of a short run.

They start as a launcher's do. `helpers.command` is for what needs `--nproc`'s parent or a new interpreter:
forks share their imports and their hash seed.
"""

import io
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stderr
from multiprocessing import connection, get_context
from subprocess import CompletedProcess

from taxoscope.processes import collect_seldom

FORKS = get_context("forkserver")
if os.environ.get("TAXOSCOPE_TEST_GPU") != "1":  # CUDA does not survive a fork
    _ZERO = "deepspeed.runtime.zero.muon.muon_optimizer"  # which each ZeRO rank would spend 3 s importing
    _SLOW = ["taxoscope.trainer.training", "timm", "accelerate"]
    FORKS.set_forkserver_preload([*_SLOW, "taxoscope.discovery.pipeline", "taxoscope.launcher.cli", _ZERO])


def place(rank, count):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"} | {key: str(n) for key, n in numbers.items()}


def _enter_rank(environment):
    collect_seldom()
    os.environ.update(place(0, 1) | {"MASTER_PORT": "0"} | environment)


def _heard(function, arguments, options, afterwards):
    try:
        with redirect_stderr(io.StringIO()) as said:
            return function(*arguments, **options), said.getvalue()
    finally:
        if afterwards:
            afterwards()


@contextmanager
def other_process(context, start, *given, afterwards=None):
    """Yields `call(function, ...)`, which runs it there. `call.said` is then what it wrote to standard error.

    The process first runs `start(*given)`, and runs `afterwards` after every call.
    """
    with ProcessPoolExecutor(1, context, start, given) as pool:

        def call(function, *arguments, **options):
            result, call.said = pool.submit(_heard, function, arguments, options, afterwards).result()
            return result

        try:
            yield call
        finally:
            pool.submit(os._exit, 0)


def one_rank_process(**environment):
    """An `other_process` that is itself the one rank."""
    return other_process(FORKS, _enter_rank, {"TAXOSCOPE_CACHE": os.environ["TAXOSCOPE_CACHE"]} | environment)


def _main(words, environment, outputs, prelude):
    from taxoscope.launcher.cli import main

    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    sys.argv[1:] = words
    exec(prelude, {"os": os, "RANK": int(environment["RANK"])})
    main()


class Launch:
    """A command that is running on `count` ranks, each after the code `prelude`. Leaving the block kills them."""

    def __init__(self, *arguments, count=1, env=None, prelude=""):
        self.words, self.outputs = list(map(str, arguments)), [tempfile.NamedTemporaryFile("r") for _ in range(2)]  # noqa: SIM115
        names, shared = [file.name for file in self.outputs], os.environ | (env or {})
        self.processes = [
            FORKS.Process(target=_main, args=(self.words, shared | place(rank, count), names, prelude))
            for rank in range(count)
        ]

    def __enter__(self):
        for process in self.processes:
            process.start()
        return self

    def __exit__(self, failure, *_):
        for process in self.processes:
            process.kill()
            process.join()
        for file in self.outputs:
            if failure:
                print(file.read())
            file.close()

    def wait(self):
        """Until all have ended, or one has failed."""
        running, status = {process.sentinel: process for process in self.processes}, 0
        while running and not status:
            (ended := running.pop(connection.wait(running)[0])).join()
            status = ended.exitcode
        return CompletedProcess(self.words, status, *(file.read() for file in self.outputs))

    def wait_for_all(self):
        """With no launcher to kill any. Returns their statuses, and their standard error."""
        for process in self.processes:
            process.join(120)
        return [process.exitcode for process in self.processes], self.outputs[1].read()


def forked(*arguments, **options):
    with Launch(*arguments, **options) as launch:
        done = launch.wait()
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def _one_of(rank, count, folder, function, arguments):
    import torch

    from taxoscope.kernels.collectives import Ranks

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    torch.save(function(Ranks(rank, count), *arguments), f"{folder}/{rank}.pt")
    torch.distributed.barrier()
    os._exit(0)


def on_ranks(function, count, *arguments):
    """Return the tensors that `function(ranks, *arguments)` gives on each of `count` ranks."""
    import torch

    with tempfile.TemporaryDirectory() as folder:
        given = count, folder, function, arguments
        torch.multiprocessing.start_processes(_one_of, given, count, start_method=FORKS.get_start_method())
        return [torch.load(f"{folder}/{rank}.pt") for rank in range(count)]
