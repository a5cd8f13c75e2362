"""`vllm serve` in a process of its own."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
# The plugin's default, whatever the caller's environment says.
FORK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    def client(self, timeout=300):
        """It ignores proxy variables, which would send loopback requests elsewhere."""
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx.Client(base_url=self.url, timeout=timeout, limits=limits, trust_env=False)


@contextlib.contextmanager
def serve(
    model, flags=(), environ=None, *, host="127.0.0.1", port=0, log=None, timeout=540, command=VLLM
):
    """Yields a Server once /health answers. Port 0 takes a free one.

    Without `log`, the log is a temporary file that lasts until the block ends.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Binding first also proves that it is not another server that answers /health.
    with socket.create_server((host, port), family=family) as probe:
        port = probe.getsockname()[1]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    with open(log, "wb") if log else tempfile.NamedTemporaryFile(suffix=".log") as output:
        process = subprocess.Popen(
            [*command, "serve", str(model), "--host", host, "--port", str(port), *map(str, flags)],
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | (environ or {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        server = Server(url, process, Path(output.name))
        try:
            _wait_until_healthy(server, timeout)
            yield server
        finally:
            _stop(process)


def _wait_until_healthy(server, timeout):
    deadline = time.monotonic() + timeout
    with server.client(timeout=5) as client:
        while server.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if client.get("/health").is_success:
                    return
            time.sleep(0.25)
    code = server.process.returncode
    what = f"was not ready in {timeout} s" if code is None else f"ended with code {code}"
    raise RuntimeError(f"The server {what}:\n{server.log.read_text(errors='replace')[-8000:]}")


def _stop(process):
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def metric(client, name, prefix="vllm"):
    lines = client.get("/metrics").raise_for_status().text.splitlines()
    [line] = [line for line in lines if line.startswith(f"{prefix}:{name}{{")]
    return float(line.split()[-1])
