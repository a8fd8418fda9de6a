"""A round that needs one rank and no training is done in the command's own process, which saves starting another."""

import signal

import torch

from ..console import say
from ..discovery.pipeline import run_round
from ..errors import Failed
from ..kernels.collectives import Ranks
from ..trainer.device.hardware import usable_gpus
from ..trainer.job import Job
from ..trainer.ranks.group import Group
from .signals import handling


def work_alone(job: Job) -> None:
    heard: list[int] = []

    def hear(number: int) -> None:
        heard.append(number)
        if heard.count(signal.SIGINT) > 1:
            raise Failed("Quit at once. The same command resumes.")
        if len(heard) == 1:
            say(f"Stopping once this is saved.{' Ctrl-C again quits at once.' if number == signal.SIGINT else ''}")

    group = Group(Ranks(), torch.device("cuda", 0) if usable_gpus() else torch.device("cpu"))
    with handling(hear), torch.random.fork_rng(devices=[]):
        run_round(job, group, lambda: bool(heard))
