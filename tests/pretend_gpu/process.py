"""A process of its own that has the pretend GPU."""

import multiprocessing
import os

from forked import other_process

from taxoscope.processes import collect_seldom

from . import GPU, install


def _start(driver, environment):
    collect_seldom()
    os.environ.pop("DS_ACCELERATOR", None)  # as a test may have left it
    os.environ.update(environment)
    install(driver, int(environment["WORLD_SIZE"]))


def _reset():
    GPU.hollow, GPU.capacity, GPU.capability = False, 80 * 2**30, (9, 0)


def process(driver, environment):
    return other_process(multiprocessing.get_context("spawn"), _start, driver, environment, afterwards=_reset)
