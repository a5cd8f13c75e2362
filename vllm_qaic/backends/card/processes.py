"""Run the SDK's compiler, and its runtime, in processes that cannot outlive or harm the engine."""

import gc
import logging
import multiprocessing
import os
import shlex
import shutil
import subprocess
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from vllm_qaic.backends.card.layout import open_program
from vllm_qaic.backends.card.sdk import Sdk
from vllm_qaic.errors import CompileError, CompileTimeoutError, DeviceError

logger = logging.getLogger(f"vllm.{__name__}")

_T = TypeVar("_T")
_LOG_LINES_SHOWN = 40
_SECONDS_BETWEEN_LINES = 60
_SECONDS_TO_EXIT = 30
# It waits for the end of its input, which comes however this process ends. Then it kills its group.
_GUARD = ("sh", "-c", "read -r _; kill -KILL 0")


def in_own_process(function: Callable[..., _T], *arguments: object) -> _T:
    """Call a function that uses the runtime. vLLM must not fork a process that has the driver."""
    # It may have no children, so vLLM will fork none either.
    if multiprocessing.current_process().daemon:
        return function(*arguments)
    # If the child collected an onnxruntime session, it would wait for threads that it lacks.
    gc.collect()
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        result, error = results.recv()
        process.join(_SECONDS_TO_EXIT)
    except EOFError:
        raise DeviceError("The process that used the SDK's runtime has crashed.") from None
    finally:
        process.kill()
        process.join()
    if error:
        raise error
    return result


def _send_result(
    sender: Connection, function: Callable[..., object], arguments: tuple[object, ...]
) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        sender.send((function(*arguments), None))
    except Exception as error:  # The parent raises it.
        error.add_note(traceback.format_exc())
        sender.send((None, error))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def run_compiler(command: list[str], sdk: Sdk, log: Path, binary: Path, seconds: float) -> None:
    """Run it for at most so many seconds. Raises a CompileError unless it writes a good binary."""
    try:
        code = _exit_code(command, log, seconds)
    except (FileNotFoundError, PermissionError) as error:
        raise CompileError(f"Cannot start the compiler of SDK {sdk.release}: {error}") from None
    # On a card's host, it has ended with 1 after it had written a good program.
    if binary.is_file() and (code == 0 or (code == 1 and in_own_process(_opens, sdk, binary))):
        return
    outcome = f"ended with code {code}" if code else f"wrote no {binary.name}"
    if code is None:
        outcome = f"was stopped after {seconds:g} s, which compile_timeout_s sets"
    # The folder is about to be removed, so that nothing is cached.
    kept = tempfile.mkdtemp(prefix="vllm-qaic-compile-")
    for file in filter(Path.is_file, log.parent.iterdir()):
        shutil.copy(file, kept)
    words = _lines(log)[-_LOG_LINES_SHOWN:]
    raise (CompileTimeoutError if code is None else CompileError)(
        f"The compiler of SDK {sdk.release} {outcome}. Its log and settings are in {kept}.\n"
        f"Command: {shlex.join(command)}\n"
        "Its output ended with:\n" + "\n".join(f"  {line}" for line in words or ["(nothing)"])
    )


def _opens(sdk: Sdk, binary: Path) -> bool:
    try:
        open_program(sdk, binary.parent)
    except DeviceError:
        return False
    return True


def _lines(log: Path) -> list[str]:
    return log.read_text(encoding="utf-8", errors="replace").splitlines()


def _exit_code(command: list[str], log: Path, seconds: float) -> int | None:
    """None if the time runs out. No process and no temporary file of the compiler's is left."""
    with (
        tempfile.TemporaryDirectory(prefix="vllm-qaic-", ignore_cleanup_errors=True) as scratch,
        log.open("wb") as output,
        subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0) as guard,
    ):
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | {"TMPDIR": scratch},
            process_group=guard.pid,
        )
        try:
            return _wait(process, log, seconds)
        finally:
            process.kill()
            process.wait()


def _wait(process: "subprocess.Popen[bytes]", log: Path, seconds: float) -> int | None:
    started = time.monotonic()
    next_line = _SECONDS_BETWEEN_LINES
    server = multiprocessing.parent_process()
    with tqdm(bar_format="Compiling for the card: {elapsed}", delay=2) as progress:
        while (elapsed := time.monotonic() - started) < seconds:
            try:
                return process.wait(timeout=min(1, seconds - elapsed))
            except subprocess.TimeoutExpired:
                progress.update()
            if server and not server.is_alive():
                raise CompileError("The compile was stopped, as the engine's server has ended.")
            if elapsed >= next_line:
                next_line += _SECONDS_BETWEEN_LINES
                last = "".join(_lines(log)[-1:]) or "nothing yet"
                logger.info("Compiling for %d min. The compiler says: %s", elapsed // 60, last)
    return None
