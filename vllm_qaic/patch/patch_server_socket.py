"""Keep a server's socket from the engines that it forks."""

import argparse
import contextlib
import functools
import os
import socket
from types import ModuleType
from typing import TYPE_CHECKING

from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import SERVERS

if TYPE_CHECKING:
    from vllm import EngineArgs


def _build(arg_utils: ModuleType) -> dict[str, object]:
    stock = arg_utils.EngineArgs.from_cli_args.__func__

    def from_cli_args(cls: type["EngineArgs"], args: argparse.Namespace) -> "EngineArgs":
        # A server has bound its socket by now.
        if address := getattr(args, "uds", None) or getattr(args, "port", None):
            for number, inode in _sockets_at(address).items():
                os.register_at_fork(after_in_child=functools.partial(_drop, number, inode))
        return stock(cls, args)

    return {"EngineArgs.from_cli_args": classmethod(from_cli_args)}


def _sockets_at(address: int | str) -> dict[int, int]:
    """The inode of each of this process's sockets that has this port or path, by its number."""
    found = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            own = socket.socket(fileno=number)
            try:
                name = own.getsockname()
            finally:
                own.detach()
            if address == (name[1] if isinstance(name, tuple) else name):
                found[number] = os.fstat(number).st_ino
    return found


def _drop(number: int, inode: int) -> None:
    with contextlib.suppress(OSError):
        if os.fstat(number).st_ino == inode:
            # Its Python object lives on, and will close that number.
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), number, inheritable=False)


PATCH = Patch(
    name="patch_server_socket",
    module="vllm.engine.arg_utils",
    targets={"EngineArgs.from_cli_args": "args"},
    why="a forked engine that outlives its server keeps the port, and clients then wait for ever",
    remove_when="vLLM closes the server's socket in a forked engine",
    build=_build,
    required=True,
    used_by=SERVERS,
)
