"""Launching the compiled kernels through the CUDA driver, on torch's current stream."""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from .compiler import cubin

BLOCK = 256  # as in csrc/common.cuh
Field = int | float  # of a kernel's one argument: 8 bytes each, pointers included


class Library:
    """The kernels, loaded on one device."""

    def __init__(self, driver: ctypes.CDLL, ordinal: int, code: bytes) -> None:
        self._driver, self._context, self._module = driver, ctypes.c_void_p(), ctypes.c_void_p()
        self._kernels: dict[str, ctypes.c_void_p] = {}
        device = ctypes.c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(device), ordinal)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)
        with self._current():
            self._call("cuModuleLoadData", ctypes.byref(self._module), code)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    @contextmanager
    def _current(self) -> Iterator[None]:
        """The backward pass runs on another thread, which may have no context yet."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def launch(self, name: str, blocks: int, fields: Sequence[Field], stream: int) -> None:
        layout = "".join(["d" if isinstance(field, float) else "q" for field in fields])
        arguments = (ctypes.c_char_p * 1)(struct.pack(layout, *fields))
        with self._current():
            if name not in self._kernels:
                kernel = ctypes.c_void_p()
                self._call("cuModuleGetFunction", ctypes.byref(kernel), self._module, name.encode())
                self._kernels[name] = kernel
            shape = (blocks, 1, 1, BLOCK, 1, 1)
            self._call("cuLaunchKernel", self._kernels[name], *shape, 0, ctypes.c_void_p(stream), arguments, None)


@cache
def library(device: torch.device) -> Library:
    major, minor = torch.cuda.get_device_capability(device)
    code = cubin(f"sm_{major}{minor}")
    return Library(ctypes.CDLL("libcuda.so.1"), device.index, code)


def launch(name: str, device: torch.device, blocks: int, fields: Sequence[Field]) -> None:
    if blocks:
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        library(device).launch(name, blocks, fields, stream)


def strided(x: Tensor) -> list[int]:
    """The fields of a `Strided`."""
    if x.dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"The fused kernels take float32 and bfloat16, not {x.dtype}.")
    return [x.data_ptr(), x.dtype == torch.bfloat16, *x.stride(), *[0] * (3 - x.dim())]
