"""CUDA graphs around the backbone's passes. On small images, launching its kernels takes longer than running them.

DeepSpeed's hooks and its step stay outside: a graph computes with aliases of the weights, and hands
their gradients to autograd like any other operator.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..console import warn
from ..methods.backbones import Backbone
from ..methods.method import Method

LARGEST_IMAGE = 64  # pixels
Work = Callable[[], None]
Recorder = Callable[[list[Work]], list[Work]]


def cuda_graphs(stages: list[Work]) -> list[Work]:
    """Record stages that always run in this order, so that they can share their memory."""
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for stage in stages * 2:  # cuDNN chooses its algorithms, which it cannot do while being recorded
            stage()
    torch.cuda.current_stream().wait_stream(stream)
    graphs = [torch.cuda.CUDAGraph() for _ in stages]
    for graph, stage in zip(graphs, stages, strict=True):
        # "thread_local", because the loader's thread goes on using the device meanwhile.
        # The outer context puts the stream back after a failed recording, which the inner one does not.
        with (
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"),
        ):
            stage()
    return [graph.replay for graph in graphs]


class Recording:
    """The passes over one list of batch shapes, with or without gradients."""

    def __init__(self, backbone: Backbone, batches: list[Tensor], recorder: Recorder) -> None:
        self._backbone, self._inputs = backbone, [batch.clone() for batch in batches]
        learning = torch.is_grad_enabled()
        self.trained = {name: p for name, p in backbone.named_parameters() if p.requires_grad and learning}
        self._aliases = {name: p.detach().requires_grad_() for name, p in self.trained.items()}
        self._upstream = torch.linspace(-1, 1, sum(map(len, batches)) * backbone.width, device=batches[0].device)
        self._upstream = self._upstream.view(-1, backbone.width).to(batches[0].dtype)
        self._gradients: tuple[Tensor, ...] = ()

        statistics = [buffer.clone() for buffer in backbone.buffers()]
        try:
            stages: list[Work] = [self._run_forward, self._run_backward][: 1 + bool(self.trained)]
            expected = self._outcome(stages)
            # Fresh aliases: autograd ties a leaf to the stream that it was first used on.
            self._aliases = {name: alias.detach().requires_grad_() for name, alias in self._aliases.items()}
            self._stages = recorder(stages)
            for got, wanted in zip(self._outcome(self._stages), expected, strict=True):
                if not (got - wanted).norm() <= 0.05 * wanted.norm():
                    raise RuntimeError("a replay differs from the passes it recorded")
        finally:
            for buffer, before in zip(backbone.buffers(), statistics, strict=True):
                buffer.copy_(before)

    def _run_forward(self) -> None:
        with torch.set_grad_enabled(bool(self.trained)):
            passes = [torch.func.functional_call(self._backbone, self._aliases, (x,)) for x in self._inputs]
            self._features = torch.cat(passes)

    def _run_backward(self) -> None:
        aliases = list(self._aliases.values())
        self._gradients = torch.autograd.grad(self._features, aliases, self._upstream, materialize_grads=True)
        self._features = self._features.detach()

    def _outcome(self, stages: list[Work]) -> list[Tensor]:
        for stage in stages:
            stage()
        gradients = [torch.cat([gradient.flatten() for gradient in self._gradients])] if self.trained else []
        return [self._features.detach().clone(), *gradients]

    def forward(self, batches: list[Tensor]) -> Tensor:
        torch._foreach_copy_(self._inputs, batches)
        self._stages[0]()
        return self._features.detach().clone()

    def backward(self, upstream: Tensor) -> list[Tensor]:
        self._upstream.copy_(upstream)
        self._stages[1]()
        return [gradient.detach() for gradient in self._gradients]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, batches: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.recording = recording
        return recording.forward(batches)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.recording.backward(upstream)


class Replayer:
    """Stands in for `Backbone.passes`, for a method that calls it with gradients once a step."""

    def __init__(self, backbone: Backbone, recorder: Recorder) -> None:
        self._backbone, self._recorder = backbone, recorder
        self._recordings: dict[object, Recording] = {}

    def __call__(self, batches: list[Tensor]) -> Tensor:
        kind = torch.is_grad_enabled(), *(batch.shape for batch in batches)
        if kind not in self._recordings:
            try:
                self._recordings[kind] = Recording(self._backbone, batches, self._recorder)
            except RuntimeError as error:
                warn(f"CUDA graphs cannot be used ({str(error).splitlines()[0]}). Training goes on without them.")
                self._backbone.replay = None
                return self._backbone.passes(batches)
        recording = self._recordings[kind]
        features: Tensor = _Replay.apply(recording, batches, *recording.trained.values())
        return features


def record_passes(method: Method, device: torch.device) -> None:
    """Call this after the engine is made, since ZeRO moves the weights."""
    if device.type == "cuda" and os.environ.get("TAXOSCOPE_GRAPHS") != "0":
        for module in method.modules():
            if isinstance(module, Backbone) and module.training and module.architecture.image_size <= LARGEST_IMAGE:
                module.replay = Replayer(module, cuda_graphs)
