"""An engine's process, which is suspended whenever it is another's turn."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil

from benchmarks.peers.environments import model_for, python_of

_QUIET = dict(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", ORT_DISABLE_TELEMETRY="1")


class EngineProcess:
    """Runs engines.py for one engine, and talks to it in JSON lines."""

    def __init__(self, name: str, model: str, root: Path) -> None:
        self.log = root / f"{name}.log"
        python = python_of(name, root)
        command = [
            python,
            Path(__file__).with_name("engines.py"),
            name,
            model_for(name, model, root),
        ]
        environ = os.environ | _QUIET | {"PATH": f"{python.parent}:{os.environ['PATH']}"}
        with self.log.open("wb") as log:
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
            self._process = psutil.Popen(command, env=environ, text=True, bufsize=1, **pipes)
        self.description = self._reply()

    def ask(self, **request) -> list[float]:
        """Send a request.

        Returns the seconds to the mean first token, the mean last, and the end.
        """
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
