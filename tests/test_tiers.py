"""The quick tier's list of modules, and its ban on engines."""

import os
import subprocess
import sys

import pytest

from tests.engines import engine
from tests.startup.no_engines import MESSAGE
from tests.tiers import QUICK, TESTS


def test_each_listed_module_exists():
    assert [pattern for pattern in QUICK if not any(TESTS.glob(pattern))] == []


def test_the_quick_tier_cannot_start_an_engine(pytestconfig, tiny):
    if not pytestconfig.getoption("quick"):
        pytest.skip("Only the quick tier forbids engines.")
    with pytest.raises(AssertionError, match=MESSAGE), engine(tiny("llama")):
        pass


def test_nor_can_a_process_that_it_starts(tmp_path):
    # A package of one class stands in for vLLM, which takes seconds to import.
    folder = tmp_path / "vllm/v1/engine"
    folder.mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    (folder / "core.py").write_text("class EngineCore: pass")
    command = [sys.executable, "-c", "from vllm.v1.engine.core import EngineCore; EngineCore()"]
    environ = os.environ | {"QUICK_TESTS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
    assert MESSAGE in done.stderr
