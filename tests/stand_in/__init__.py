"""A stand-in for the Cloud AI SDK: strict about its interface, and computing on the reference.

It shows that the card back end keeps to the vendor's published interface, and nothing about
hardware. Its files load this package under another name, so imports within it are relative.
"""

import contextlib
import importlib
import platform
import shlex
import sys
from pathlib import Path

from .machine import CHOICES, DEFAULTS, FAULTS, Machine, parse_version

_MODULES = ("qaicrt", "QAicApi_pb2")
# It would double every compile. Its own tests switch it on.
_NO_TRIAL = {"VLLM_QAIC_CARD_TRIAL": "0"}
_LOADER = f"""\
import importlib.util
import sys

if "_qaic_stand_in" not in sys.modules:
    _spec = importlib.util.spec_from_file_location("_qaic_stand_in", {__file__!r})
    sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_spec.name])
"""


class StandIn:
    """A test's handle on one installed stand-in: its settings, faults and logs."""

    def __init__(self, root):
        self.root = Path(root)
        self.environ = {"VLLM_QAIC_SDK_DIR": str(root), "VLLM_QAIC_BACKEND": "card", **_NO_TRIAL}
        self._machine = Machine(root)

    @contextlib.contextmanager
    def activate(self):
        """Forget any stand-in that this process has imported, on entry and on exit."""
        _forget_imports()
        try:
            yield self
        finally:
            _forget_imports()

    def configure(self, **settings):
        _refuse_unknown(settings, DEFAULTS)
        for name in settings.keys() & CHOICES.keys():
            _refuse_unknown([settings[name]], CHOICES[name])
        with self._machine.editing() as state:
            state.update(settings)

    @contextlib.contextmanager
    def fault(self, name, **options):
        """Faults of chips strike them all, unless `chips` lists some."""
        _refuse_unknown([name], FAULTS)
        _refuse_unknown(options, FAULTS[name])
        with self._machine.editing() as state:
            state["faults"][name] = options
            if name == "device_lost":
                self._machine.run_tally.write_bytes(b"")
        try:
            yield self
        finally:
            with self._machine.editing() as state:
                state["faults"].pop(name, None)

    def held(self):
        return {chip for claim in self._machine.claims() for chip in claim["chips"]}

    def compiles(self):
        """The command line of each call of the compiler, with the executable first."""
        return self._machine.read_log("compiles")

    def events(self):
        """Dicts whose "event" is load, activate, deactivate or run."""
        return self._machine.read_log("events")


def install(root, version="1.22.0", chips=4, cores=16, dram_mb=32000):
    root = Path(root).absolute()
    for part in ("apps", "platform"):
        element = f"<base_version>{version}</base_version>"
        _write(
            root / f"versions/{part}.xml", f"<versions><ci_build>{element}</ci_build></versions>\n"
        )
    compiler = "qaic-compile" if parse_version(version) >= (1, 21, 6) else "qaic-exec"
    _write_tool(root, f"exec/{compiler}", "compiler")
    _write_tool(root, "tools/qaic-util", "util", "-S")
    _write(
        root / "dev/lib" / platform.machine() / "qaicrt.py",
        f"{_LOADER}from _qaic_stand_in.runtime import api as _api\n"
        f"globals().update(_api({str(root)!r}))\n",
    )
    _write(
        root / "dev/python/QAicApi_pb2.py",
        f"{_LOADER}from _qaic_stand_in.messages import API as _API\nglobals().update(_API)\n",
    )
    hardware = {"version": version, "chips": chips, "cores": cores, "dram_mb": dram_mb}
    Machine.create(root, hardware)
    return StandIn(root)


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _write_tool(root, name, module, *python_flags):
    script, tool = root / "stand_in" / f"run_{module}.py", root / name
    _write(
        script,
        f"{_LOADER}from _qaic_stand_in.{module} import main\n"
        f"sys.exit(main({str(root)!r}, [{str(tool)!r}, *sys.argv[1:]]))\n",
    )
    # A #! line cannot hold a long path, or one with spaces.
    command = shlex.join([sys.executable, *python_flags, str(script)])
    _write(tool, f'#!/bin/sh\nexec {command} "$@"\n')
    tool.chmod(0o755)


def _refuse_unknown(given, known):
    if unknown := set(given) - set(known):
        raise ValueError(f"{sorted(unknown)} not among {sorted(known)}")


def _forget_imports():
    for name in _MODULES:
        sys.modules.pop(name, None)
    sys.path[:] = [
        entry
        for entry in sys.path
        if not any(
            folder.name == "dev" and Machine(folder.parent).state_file.exists()
            for folder in Path(entry).parents[:2]
        )
    ]
    importlib.invalidate_caches()
