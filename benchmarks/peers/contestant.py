"""An engine's process, which is suspended whenever it is another's turn."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil

from benchmarks.peers.environments import PACKAGES, QUIET, python_of


class EngineProcess:
    """Runs a script in an engine's environment, and talks to it in JSON lines."""

    def __init__(self, name: str, script: list, root: Path, environ: dict | None = None) -> None:
        self.log = root / f"{name}.log"
        python = python_of(name, root)
        command = [python, *script]
        path = {"PATH": f"{python.parent}:{os.environ['PATH']}"}
        environ = os.environ | QUIET | path | (environ or {})
        if name in PACKAGES:
            # The plugin must not reach a peer's vLLM, even from the working folder.
            environ |= dict(PYTHONPATH="", PYTHONSAFEPATH="1")
        with self.log.open("wb") as log:
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
            self._process = psutil.Popen(command, env=environ, text=True, bufsize=1, **pipes)
        self.description = self._reply()

    def ask(self, **request):
        """Send a request, and return the script's reply."""
        for process in self._processes():
            process.resume()
        print(json.dumps(request), file=self._process.stdin)
        return self._reply()

    def peak_mib(self) -> float:
        """Each process's peak, less the pages that it only shares with the others."""
        total = 0
        for process in self._processes():
            status = Path(f"/proc/{process.pid}/status").read_text()
            now = process.memory_full_info()
            total += int(status.split("VmHWM:")[1].split()[0]) * 1024 - (now.rss - now.pss)
        return total / 2**20

    def close(self) -> None:
        """Kill the engine's processes."""
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()

    def _processes(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def _reply(self):
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"An engine has stopped. See {self.log}.")
        for process in self._processes():
            process.suspend()
        return json.loads(line)
