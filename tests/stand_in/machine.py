"""What all processes on one stand-in share: settings, faults, claims on chips, and logs."""

import contextlib
import fcntl
import json
import os
from pathlib import Path

DEFAULTS = {
    "run_ms": 0,
    # In place of run_ms: a card's name and the cost model's constants, by which each run is timed.
    "timing": None,
    # For each flag, such as "mos=1": the factor by which it changes the time of a run.
    "flag_costs": {},
    # Off, a run ends at once, and only its entry in the log says how long it would take.
    "sleeps": True,
    "compute": True,
    # Whether it rounds each result to fp16. Otherwise it computes in float32.
    "fp16": False,
    # See flaws.py.
    "flaws": {},
    # The compiler's exit code after it has written a good program.
    "exit_code": 0,
    "hardware": "ai100",
    "break_logit": False,
    "exact_state": False,
    "log_runs": False,
    # Whether PCIe peer-to-peer is switched on.
    "p2p": True,
    "retains": "always",
    "slices": "work",
    # The most by which a logit differs with the slot, as it does in fp16.
    "slot_noise": 0,
    # None for no limit.
    "max_specializations": 10,
    "mxfp6_rule": "card",
}
CHOICES = {
    "retains": ("always", "one chip", "never", "all but layer 1"),
    "slices": (
        *("work", "refused", "misplaced", "wrong slot", "uploads to slot 0"),
        *("only at 0", "start ignored"),
    ),
    "mxfp6_rule": ("card", "ocp"),
}
# Each fault, with its options.
FAULTS = {
    "compile_fails": (),
    "compile_hangs": (),
    "no_memory": (),
    "timeout": (),
    "hang": (),
    "busy": ("chips",),
    "occupied": ("chips",),
    "not_ready": ("chips",),
    "device_lost": ("chips", "after_runs"),
}


def parse_version(text):
    return tuple(map(int, text.split(".")))


def visible_chips(count):
    """The chips that a client sees. It knows each by its index in this list."""
    listed = os.environ.get("QAIC_VISIBLE_DEVICES", "").strip()
    return [int(chip) for chip in listed.split(",")] if listed else list(range(count))


class Machine:
    """The files in which one stand-in keeps what its processes share."""

    def __init__(self, root):
        self._folder = Path(root) / "stand_in"
        self.state_file = self._folder / "state.json"
        # One byte for each run since `device_lost` was set.
        self.run_tally = self._folder / "runs"
        self._parsed = (b"", {})

    @classmethod
    def create(cls, root, hardware):
        cls(root).state_file.write_text(json.dumps({**hardware, **DEFAULTS, "faults": {}}))

    @property
    def state(self):
        text, parsed = self.state_file.read_bytes(), self._parsed
        if text != parsed[0]:
            parsed = self._parsed = (text, json.loads(text))
        return parsed[1]

    @property
    def version(self):
        return parse_version(self.state["version"])

    @contextlib.contextmanager
    def _locked(self):
        with open(self._folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def editing(self):
        with self._locked():
            state = json.loads(self.state_file.read_bytes())
            yield state
            draft = self.state_file.with_suffix(".new")
            draft.write_text(json.dumps(state))
            draft.replace(self.state_file)

    def strikes(self, fault, chips):
        options = self.state["faults"].get(fault)
        return options is not None and not set(options.get("chips", chips)).isdisjoint(chips)

    def lost(self, chips):
        after = self.state["faults"].get("device_lost", {}).get("after_runs", 0)
        return self.strikes("device_lost", chips) and self.run_tally.stat().st_size >= after

    def ready(self, chips):
        present = all(0 <= chip < self.state["chips"] for chip in chips)
        return present and not self.strikes("not_ready", chips) and not self.lost(chips)

    def count_run(self):
        with self.run_tally.open("ab") as tally:
            tally.write(b".")

    def claims(self):
        """A claim counts while its file is locked, so a dead process holds nothing."""
        live = []
        for path in self._folder.glob("*.claim"):
            with contextlib.suppress(FileNotFoundError), path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    live.append(json.load(file))
        return live

    def free(self, chip):
        """The chip's free cores and megabytes."""
        claims = [claim for claim in self.claims() if chip in claim["chips"]]
        cores = self.state["cores"] - sum(claim["cores"] for claim in claims)
        megabytes = self.state["dram_mb"] - sum(claim["megabytes"] for claim in claims)
        return 0 if self.strikes("occupied", [chip]) else cores, megabytes

    def claim(self, chips, cores, megabytes):
        """Give a function that ends the claim, or None if too few cores remain."""
        with self._locked():
            if self.strikes("busy", chips) or any(self.free(chip)[0] < cores for chip in chips):
                return None
            draft = self._folder / os.urandom(8).hex()
            file = draft.open("w")
            json.dump({"chips": chips, "cores": cores, "megabytes": megabytes}, file)
            file.flush()
            fcntl.flock(file, fcntl.LOCK_EX)
            path, owner = draft.rename(draft.with_suffix(".claim")), os.getpid()

        def release():
            if os.getpid() == owner:
                path.unlink(missing_ok=True)
            file.close()

        return release

    def log(self, name, entry):
        with open(self._folder / f"{name}.jsonl", "ab", buffering=0) as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def read_log(self, name):
        path = self._folder / f"{name}.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]
