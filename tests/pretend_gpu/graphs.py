"""CUDA graphs. Recording computes nothing, and a replay runs the operators again on the very same memory."""

import weakref
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .arithmetic import compute, laid_on, layout_of, zero_pages
from .device import GPU, HERE, Fault, Pool, allocation_of, storage_of


class Address:
    """Where a storage was. A graph's own memory outlives the tensors in it, and no other does."""

    def __init__(self, storage):
        allocation = getattr(storage, "allocation", None)
        self._storage, self._size, self._spare = weakref.ref(storage), storage.nbytes(), None
        self._pooled = bool(allocation and allocation.pool)

    def storage(self):
        if (storage := self._storage()) is not None:
            return storage
        if not self._pooled:
            raise Fault("a graph uses a tensor that has been freed")
        if self._spare is None:
            self._spare = zero_pages(self._size)
        return self._spare

    def allocation(self):
        storage = self._storage() if self._pooled else self.storage()
        return getattr(storage, "allocation", None)


class Operand:
    def __init__(self, tensor):
        storage = storage_of(tensor)
        if not hasattr(storage, "address"):
            storage.address = Address(storage)
        self.address, self._layout = storage.address, layout_of(tensor)

    def tensor(self):
        return laid_on(self.address.storage(), *self._layout)


class Node(NamedTuple):
    operator: object
    inputs: tuple
    outputs: list
    changed: list


class CUDAGraph:
    def __init__(self):
        self.pool, self._nodes = None, []

    def add(self, operator, arguments, keywords, results, changed):
        def operand(tensor):  # a number on the host is copied into the graph
            return Operand(tensor) if allocation_of(tensor) else tensor.clone()

        inputs, outputs = tree_map_only(torch.Tensor, operand, ((arguments, keywords), tree_leaves(results)))
        self._nodes.append(Node(operator, inputs, outputs, [Operand(tensor) for tensor in changed]))

    def replay(self):
        def living(operands):
            return {leaf.address.allocation() for leaf in tree_leaves(operands) if isinstance(leaf, Operand)} - {None}

        GPU.count("replays")
        GPU.current_stream().run(
            living([node.inputs for node in self._nodes]),
            living([(node.outputs, node.changed) for node in self._nodes]),
        )
        if GPU.hollow:
            return
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
            for operator, inputs, outputs, _ in self._nodes:
                if torch.Tag.inplace_view in operator.tags:  # it moves no data, and each operand has its layout
                    continue
                results = compute(operator, *tree_map_only(Operand, Operand.tensor, inputs))
                for output, result in zip(outputs, tree_leaves(results), strict=True):
                    if isinstance(output, Operand) and result is not None and result.numel():
                        output.tensor().copy_(result)


@contextmanager
def using(stream):
    before, HERE.stream = HERE.stream, stream or HERE.stream
    try:
        yield
    finally:
        HERE.stream = before


@contextmanager
def recording(graph, pool=None, stream=None, capture_error_mode="global"):
    GPU.synchronize()
    stream = stream or torch.cuda.Stream()
    if stream is GPU.streams[0]:
        raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
    graph.pool, stream.recording = pool or Pool(), graph
    GPU.open_pools.add(graph.pool)
    try:
        with using(stream):
            yield
    finally:
        stream.recording = None
    end_allocating(GPU.index, graph.pool)  # as in torch, not reached after a recording that CUDA refused


def end_allocating(gpu, pool):
    if pool not in GPU.open_pools:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    GPU.open_pools.remove(pool)
