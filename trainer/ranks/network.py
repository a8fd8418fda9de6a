"""Finding out that every rank has come, and at which address the others reach this one."""

import ipaddress
import os
import socket
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING

import psutil

from ...errors import Failed, some

if TYPE_CHECKING:
    from torch.distributed import Store

LOOPBACK = "127.0.0.1"


def roll_call(store: "Store", answer: str, seconds: float, waited: float = 0) -> list[str]:
    """Return every rank's answer, in rank order, before there is a process group. `waited` counts towards `seconds`."""
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    call = store.add(f"roll calls of {rank}", 1)  # a store can outlive a run
    keys = [f"roll call {call} of {other}" for other in range(count)]
    store.set(keys[rank], answer)
    try:
        store.wait(keys, timedelta(seconds=max(1, seconds - waited)))
    except RuntimeError:
        absent = [other for other, key in enumerate(keys) if not store.check([key])]
        raise Failed(
            f"Not every rank came within {seconds} seconds: {some(absent)} did not. Each must run this command, "
            "with --run on a file system that all nodes share."
        ) from None
    return [store.get(key).decode() for key in keys]


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def resolve(host: str) -> str:
    """IPv4 where there is a choice, and loopback for a name that has no address."""
    with suppress(socket.gaierror):
        return str(min(socket.getaddrinfo(host, None), key=lambda found: found[0])[4][0])
    return LOOPBACK


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interfaces() -> dict[str, list[str]]:
    return {
        name: [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        for name, entries in psutil.net_if_addrs().items()
    }


def own_address(first: list[str]) -> str:
    """This rank's, for gloo too. `first` has the first rank's host as each rank resolves it.

    Gloo listens wherever the host's name resolves to, which on Debian is 127.0.1.1 on the host itself.
    So unless GLOO_SOCKET_IFNAME names an interface, one with such a name gets the one that leads to the first rank.
    """
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        return next(iter(_interfaces().get(named.partition(",")[0], ())), LOOPBACK)  # gloo refuses an unknown one
    if not (outside := [address for address in first if not _is_loopback(address)]):
        return LOOPBACK
    with socket.socket(family(outside[0]), socket.SOCK_DGRAM) as probe:
        probe.connect((outside[0], 1))  # sends nothing, and only looks up the route
        address = str(probe.getsockname()[0])
    if _is_loopback(resolve(socket.gethostname())):
        os.environ["GLOO_SOCKET_IFNAME"] = next(name for name, held in _interfaces().items() if address in held)
    return address
