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
_CHOICES = ("-O", "-march=", "-std=", "-fvisibility=")


def compiler() -> tuple[str, ...]:
    """The C compiler's command, with its flags. Raises a ConfigError if there is no compiler.

    All of CC comes first, as it may begin with a launcher such as ccache.
    """
    try:
        words = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise ConfigError(f"CC is not a command: {error}.") from None
    if shutil.which(words[0]) is None:
        raise ConfigError(
            f"The simulator needs a C compiler, and {words[0]} is not on the PATH. Install gcc, "
            "name a compiler in CC, or set VLLM_QAIC_BACKEND=reference, which is much slower."
        )
    # The last flag wins, so ours must leave out what the user has chosen.
    chosen = tuple(start for start in _CHOICES if any(word.startswith(start) for word in words))
    return *words, *(flag for flag in _FLAGS if not flag.startswith(chosen))


def library() -> Path:
    """The path of the kernels' shared library, which is built unless the cache has it."""
    command = compiler()
    sources = sorted(_SOURCES.glob("*.[ch]"))
    text = _macros(command) + b"".join(file.read_bytes() for file in sources)
    key = {"command": command, "sources and processor": hashlib.sha256(text).hexdigest()}

    def build(folder: Path) -> None:
        files = (str(file) for file in sources if file.suffix == ".c")
        _run(*command, "-shared", "-o", str(folder / _LIBRARY), *files, "-lm")

    entry = default_store().get_or_build("kernels", key, build, label="the simulator's kernels")
    if os.statvfs(entry.path).f_flag & os.ST_NOEXEC:
        raise ConfigError(
            f"The simulator's kernels cannot be loaded from {entry.path}, which is mounted noexec. "
            "Set VLLM_CACHE_ROOT to a folder on another mount, or set VLLM_QAIC_BACKEND=reference."
        )
    return entry.path / _LIBRARY


@functools.cache
def _macros(command: tuple[str, ...]) -> bytes:
    """The compiler's predefined macros, which tell apart the hosts that share a cache."""
    return _run(*command, "-dM", "-E", "-x", "c", os.devnull)


def _run(*command: str) -> bytes:
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        words = done.stderr.decode(errors="replace")[-4000:]
        raise CompileError(f"The simulator's kernels did not build: {shlex.join(command)}\n{words}")
    return done.stdout
