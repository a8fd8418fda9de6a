"""The one training loop. It does not know which method it runs."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..console import progress
from ..data.loading.loader import Loader
from ..data.randomness import key
from ..errors import Diverged, Stopped
from ..methods.method import Method
from .checkpoints.saver import Saver
from .device.hardware import peak_memory_gb
from .device.memory import resident_budget
from .engine import Engine
from .finishing import Model
from .health import Health
from .job import Job
from .ranks.group import Group
from .schedule import learning_rate


class Stopwatch:
    """Means over the steps since the last line: a GPU runs behind the host, so one step has no time of its own."""

    def __init__(self) -> None:
        self.began, self.steps, self.waited = time.perf_counter(), 0, 0.0

    def read(self, images: int) -> dict[str, float]:
        seconds = (time.perf_counter() - self.began) / self.steps
        return {
            "step_seconds": seconds,
            "data_wait_seconds": self.waited / self.steps,
            "images_per_second": images / seconds,
        }


@dataclass
class Loop:
    job: Job
    group: Group
    method: Method
    engine: Engine
    loader: Loader
    saver: Saver
    health: Health

    @property
    def model(self) -> Model:
        return Model(self.job, self.group, self.method.final, self.loader)

    def run(self, start: int, told_to_stop: Callable[[], bool]) -> None:
        """Do the steps after `start`, save the last one, and let the method make its model final."""
        with progress("Training", self.job.config.train.steps, start) as show:
            for step, note in self.steps(start, told_to_stop):
                show(step, note)
        self.saver.wait()
        self.model.share_buffers()
        self.method.after_training(partial(self.loader.scan, purpose="after training"))

    def steps(self, start: int, told_to_stop: Callable[[], bool]) -> Iterator[tuple[int, str]]:
        """Yield each step's number when it is done, with a note for the progress bar."""
        config, method = self.job.config, self.method
        total, images = config.train.steps, sum(stream.size for stream in method.streams.values())
        batches = self.loader.batches(method.streams, range(start, total))
        watch, saved_at, note = Stopwatch(), time.monotonic(), ""
        with closing(batches):
            for step in range(start + 1, total + 1):
                if step > 1:  # after the last step's checkpoint, so that a kill during a long sweep loses little
                    watch.began += self._between_steps(step - 1)
                asked = time.perf_counter()
                batch = next(batches)
                watch.waited += time.perf_counter() - asked
                watch.steps += 1

                overdue = time.monotonic() - saved_at > 60 * config.checkpoint.minutes
                votes = self.group.control.vote(told_to_stop(), overdue or self.saver.failed)
                rate = learning_rate(batch.step, config.train)
                self._seed(batch.step)
                self.health.add(self.engine.step(batch, rate))
                method.after_step(batch.step)
                if step == start + 2:  # cuDNN's trials in the first step make torch give memory back
                    self.loader.keep_decoded(resident_budget(self.group.device))
                stop, save = votes()

                last = step == total
                log = last or step % config.log.every == 0
                save = save or stop or last or step % config.checkpoint.every == 0
                if log or save or self.health.due or self.engine.skipped_steps:
                    metrics = self._check(step)
                    if log:
                        memory = peak_memory_gb(self.group.device)
                        self.log({"step": step, **metrics, "lr": rate, **watch.read(images), "memory_gb": memory})
                        watch, note = Stopwatch(), f"loss {metrics['loss']:.3f}"
                if save:
                    self.saver.save(step)
                    saved_at = time.monotonic()
                if stop and not last:
                    self.saver.wait()
                    raise Stopped(f"Stopped after saving step {step:,} of {total:,}. The same command resumes.")
                yield step, note

    def _seed(self, step: int) -> None:
        """For backbones that drop paths at random. Nothing else in a step uses torch's generators."""
        device = self.group.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(key(self.job.config.seed, "torch", step, self.group.ranks.index)))

    def _check(self, step: int) -> dict[str, float]:
        metrics = self.health.check(step)
        if self.engine.skipped_steps:
            raise Diverged(
                f"A gradient is not finite at step {step}. The last good checkpoint is kept. "
                "Resume with train.precision=fp32, or lower train.lr in a new run."
            )
        return metrics

    def _between_steps(self, step: int) -> float:
        """Sweep and score, where they are due. Return the time taken, which is no part of a step's."""
        began = time.perf_counter()
        if self.method.sweep_every and step % self.method.sweep_every == 0:
            self.model.share_buffers()
            self.method.sweep(partial(self.loader.scan, purpose=f"sweep {step}"))
            self.log({"step": step, "sweep_seconds": time.perf_counter() - began})
        if (every := self.job.config.log.evaluate_every) and step % every == 0:
            self.model.score(step)
        return time.perf_counter() - began

    def log(self, line: dict[str, Any]) -> None:
        if self.group.first:
            self.job.run.log(line)
