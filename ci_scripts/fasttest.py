"""Run each module of tests/e2e as a job: a pytest process with devices and a port of its own."""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from vllm_qaic.backends.card.chips import list_chips, named_chips
from vllm_qaic.backends.card.sdk import Sdk
from vllm_qaic.config import QaicConfig, parse_config, values
from vllm_qaic.errors import ConfigError, DeviceError

JOBS = Path(__file__).resolve().parents[1] / "tests" / "e2e"
# Each simulated device costs an engine's memory.
MAX_SIMULATED_DEVICES = 4
LOG_TAIL_LINES = 40


def say(message: str) -> None:
    """Print a line of the scheduler's report."""
    print(f"[scheduler] {message}", flush=True)


@dataclass
class Job:
    """A test module, and how many devices it needs."""

    path: Path
    name: str
    needs: int = 1


class Collector:
    """A pytest plugin that makes a job of each module.

    A module that cannot be imported still becomes a job, whose log then says why.
    """

    def __init__(self, folder: Path, modules: Sequence[Path]) -> None:
        self._folder = folder
        self._wanted = modules or [folder]
        self.jobs: dict[Path, Job] = {}

    def pytest_pycollect_makemodule(self, module_path: Path) -> None:
        # pytest also visits the files beside each folder on its way down.
        if any(module_path.is_relative_to(path) for path in self._wanted):
            name = str(module_path.relative_to(self._folder).with_suffix(""))
            self.jobs[module_path] = Job(module_path, name)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if marker := item.get_closest_marker("devices"):
            job = self.jobs[item.path]
            job.needs = max(job.needs, *marker.args)


def collect(folder: Path, names: Sequence[str]) -> list[Job]:
    """The folder's jobs that have these names. With no names, all of them."""
    modules = [folder / f"{name}.py" for name in names]
    for module in modules:
        if not module.is_file():
            raise ConfigError(f"There is no job {module.stem} in {folder}.")
    paths = map(str, modules or [folder])
    collector = Collector(folder, modules)
    with tempfile.TemporaryFile("w+") as output:
        with contextlib.redirect_stdout(output):
            code = pytest.main(["--collect-only", *paths], plugins=[collector])
        if code == pytest.ExitCode.INTERNAL_ERROR or not collector.jobs:
            output.seek(0)
            raise ConfigError(f"Cannot collect any job from {folder}:\n{output.read()}")
    return list(collector.jobs.values())


class Run:
    """A job that has been started."""

    def __init__(self, job: Job, devices: list[int], environ: Mapping[str, str], logs: Path):
        self.job = job
        self.devices = devices
        self.folder = logs / job.name
        self.folder.mkdir(parents=True)
        self.log = self.folder / "job.log"
        self._results = self.folder / "results.xml"
        command = [sys.executable, "-u", "-m", "pytest", str(job.path), "-vs", "-ra", "--timeout=0"]
        command += [f"--basetemp={self.folder / 'tmp'}", f"--junitxml={self._results}"]
        self._started = time.monotonic()
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                env={**environ, "QAIC_VISIBLE_DEVICES": ",".join(map(str, devices))},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def seconds(self) -> float:
        """The time since the job started."""
        return time.monotonic() - self._started

    def outcome(self, timeout: float) -> str | None:
        """PASS, FAIL, SKIP or TIMEOUT. None while the job runs."""
        code = self._process.poll()
        if code is None:
            return "TIMEOUT" if self.seconds > timeout else None
        if code not in (0, pytest.ExitCode.NO_TESTS_COLLECTED) or not self._results.exists():
            return "FAIL"
        cases = ElementTree.parse(self._results).findall(".//testcase")
        if not cases:
            return "FAIL"
        return "SKIP" if all(case.find("skipped") is not None for case in cases) else "PASS"

    def stop(self) -> None:
        """Ends the job's whole session, since a server has a process group of its own in it."""
        deadline = time.monotonic() + 30
        while (members := self._members()) and time.monotonic() < deadline:
            for member in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            time.sleep(0.05)
        if members:
            raise DeviceError(f"{self.job.name} cannot be ended, and holds devices {self.devices}.")
        self._process.wait()

    def _members(self) -> list[psutil.Process]:
        members = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                if os.getsid(pid) == self._process.pid:
                    member = psutil.Process(pid)
                    if member.status() != psutil.STATUS_ZOMBIE:
                        members.append(member)
        return members

    def report(self, outcome: str) -> None:
        """Print the outcome. The job's files are removed only if it passed."""
        kept = "" if outcome == "PASS" else f", log: {self.log}"
        say(f"{outcome} {self.job.name} ({self.seconds:.0f} s){kept}")
        if outcome == "PASS":
            shutil.rmtree(self.folder)
        elif outcome != "SKIP":
            lines = self.log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
            print("\n".join(f"    {line}" for line in lines), flush=True)


def schedule(
    jobs: list[Job], pool: list[int], environ: Mapping[str, str], args: argparse.Namespace
) -> list[str]:
    """Run the jobs as devices come free, and give their outcomes in the order of ending."""
    outcomes = []
    waiting = []
    free = list(pool)
    for port, job in enumerate(jobs, args.port):
        if job.needs > len(pool):
            say(f"SKIP {job.name}: it needs {job.needs} devices, and the pool has {len(pool)}")
            outcomes.append("SKIP")
        else:
            waiting.append((job, port))
    # Wide jobs go first, while the whole pool is free.
    waiting.sort(key=lambda entry: -entry[0].needs)
    logs = Path(tempfile.mkdtemp(prefix="qaic-fasttest-"))
    running: list[Run] = []
    try:
        while waiting or running:
            for job, port in list(waiting):
                if job.needs <= len(free):
                    waiting.remove((job, port))
                    devices = free[: job.needs]
                    free = free[job.needs :]
                    address = {"FASTTEST_HOST": args.host, "FASTTEST_PORT": str(port)}
                    running.append(Run(job, devices, {**environ, **address}, logs))
                    say(f"START {job.name} on devices {devices}, port {port}")
            time.sleep(0.1)
            for run in list(running):
                if outcome := run.outcome(args.timeout):
                    running.remove(run)
                    run.stop()
                    run.report(outcome)
                    outcomes.append(outcome)
                    free = sorted(free + run.devices)
    finally:
        for run in running:
            run.stop()
        # Only now, because printing fails when the terminal has gone.
        for run in running:
            say(f"STOPPED {run.job.name}, log: {run.log}")
        if not any(logs.rglob("job.log")):
            shutil.rmtree(logs)
    return outcomes


def card_pool(config: QaicConfig, named: Sequence[int] | None) -> list[int]:
    """The ids of the named chips, or else of the idle ones."""
    chips = list_chips(Sdk.find(config.device.sdk_dir))
    if named:
        return [named_chips(chips, [qid])[0].id for qid in named]
    if idle := [chip.id for chip in chips if chip.idle]:
        return idle
    found = ", ".join(map(str, chips)) or "no chip"
    raise DeviceError(f"No chip is idle: the host has {found}. Name chips with --device-ids.")


def choose_pool(named: Sequence[int] | None) -> tuple[list[int], dict[str, str]]:
    """The devices, and the variables that jobs get unless they are set already."""
    config = parse_config(None, quantization=None, kv_cache_dtype="auto")
    named = named or config.chips.device_group
    if config.device.backend == "card" or (
        config.device.backend == "auto" and config.device.sdk_dir.is_dir()
    ):
        pool = card_pool(config, named)
        say(f"Chips {pool}, with the SDK in {config.device.sdk_dir}")
        return pool, {}
    cores = len(os.sched_getaffinity(0))
    pool = list(named or range(min(cores, MAX_SIMULATED_DEVICES)))
    threads = str(config.device.max_cpu_threads or max(1, cores // len(pool)))
    say(f"No card is used: simulated devices {pool}, {threads} thread(s) each")
    return pool, {"VLLM_QAIC_MAX_CPU_THREADS": threads, "OMP_NUM_THREADS": threads}


def parse_arguments() -> argparse.Namespace:
    """Read the command line. Unknown arguments are listed and ignored."""
    parser = argparse.ArgumentParser(
        "ci_fasttest_qaic_aot.sh", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--host", default="127.0.0.1", help="where servers listen (%(default)s)")
    parser.add_argument("--port", type=int, default=8080, help="the first job's (%(default)s)")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds a job (%(default)s)")
    parser.add_argument(
        "--device-ids",
        type=values.device_ids,
        default=os.environ.get("DEVICE_IDS") or None,
        help="such as 0,1 (DEVICE_IDS, or else QAIC_VISIBLE_DEVICES, or else the idle chips)",
    )
    parser.add_argument("--jobs-dir", type=Path, default=JOBS, help="the jobs' folder (tests/e2e)")
    parser.add_argument("--jobs", nargs="+", default=[], help="only these, such as test_sleep")
    args, others = parser.parse_known_args()
    if not 0 < args.port < 65536:
        parser.error("--port must be from 1 to 65535")
    if not args.timeout > 0:
        parser.error("--timeout must be above 0")
    if others:
        say(f"Ignoring unknown arguments: {' '.join(others)}")
    return args


def main() -> int:
    """Run the fast test, and give its exit code."""
    started = time.monotonic()
    args = parse_arguments()
    # Jobs are in other sessions, so no signal reaches them: unwind, and end them on the way.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    # Taken before collection, whose imports may set variables.
    environ = {name: value for name, value in os.environ.items() if value}
    try:
        pool, defaults = choose_pool(args.device_ids)
        jobs = collect(args.jobs_dir.resolve(), args.jobs)
        outcomes = schedule(jobs, pool, defaults | environ, args)
    except (ConfigError, DeviceError) as error:
        say(str(error))
        return 1
    passed = outcomes.count("PASS")
    skipped = outcomes.count("SKIP")
    if skipped:
        say(f"{skipped} job(s) skipped")
    say(f"{passed}/{len(outcomes) - skipped} job(s) passed")
    say(f"Total time: {time.monotonic() - started:.0f} s")
    return 0 if passed and passed + skipped == len(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
