"""The simulator's kernels: C, built for this processor on first use, and loaded by onnxruntime."""

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from vllm_qaic.errors import CompileError, ConfigError
from vllm_qaic.store import default_store

DOMAIN = "vllm_qaic.sim"
_SOURCES = Path(__file__).parent
_LIBRARY = "kernels.so"
_FLAGS = ("-O3", "-march=native", "-std=gnu11", "-fvisibility=hidden", "-fPIC", "-Wno-psabi")


def compiler() -> tuple[str, ...]:
    """The command, with any flags of the user's last so that they win."""
    program, *flags = shlex.split(os.environ.get("CC") or "cc")
    if shutil.which(program) is None:
        raise ConfigError(
            f"The simulator needs a C compiler, and {program} is not on the PATH. Install gcc, "
            "name a compiler in CC, or set VLLM_QAIC_BACKEND=reference, which is much slower."
        )
    return program, *_FLAGS, *flags


def library() -> Path:
    command, sources = compiler(), sorted(_SOURCES.glob("*.[ch]"))
    text = _macros(command) + b"".join(file.read_bytes() for file in sources)
    key = {"command": command, "sources and processor": hashlib.sha256(text).hexdigest()}

    def build(folder: Path) -> None:
        files = (str(file) for file in sources if file.suffix == ".c")
        _run(*command, "-shared", "-o", str(folder / _LIBRARY), *files, "-lm")

    entry = default_store().get_or_build("kernels", key, build, label="the simulator's kernels")
    return entry.path / _LIBRARY


@functools.cache
def _macros(command: tuple[str, ...]) -> bytes:
    """They name the compiler and the instructions, and hosts that differ may share a cache."""
    return _run(*command, "-dM", "-E", "-x", "c", os.devnull)


def _run(*command: str) -> bytes:
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        words = done.stderr.decode(errors="replace")[-4000:]
        raise CompileError(f"The simulator's kernels did not build: {shlex.join(command)}\n{words}")
    return done.stdout
