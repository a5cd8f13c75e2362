import pkgutil
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

HEAVY = {"vllm", "torch", "transformers", "numpy", "numba", "onnx", "onnxruntime"}


def modules_after(code):
    """The modules that a fresh interpreter has loaded once it has run code."""
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    return set(subprocess.check_output(command, text=True).split())


@pytest.mark.parametrize(
    "module", ["vllm_qaic", "vllm_qaic.config", "vllm_qaic.envs", "vllm_qaic.store"]
)
def test_import_loads_nothing_heavy(module):
    loaded = modules_after(f"import {module}")
    assert module in loaded
    assert not loaded & HEAVY


def test_platform_entry_point_names_an_out_of_tree_platform():
    from vllm.platforms import Platform

    (entry,) = entry_points(group="vllm.platform_plugins", name="qaic")
    platform = pkgutil.resolve_name(entry.load()())
    assert issubclass(platform, Platform)
    assert platform().is_out_of_tree()


def test_general_entry_point_imports_the_patch_layer():
    loaded = modules_after(
        "from importlib.metadata import entry_points\n"
        "(entry,) = entry_points(group='vllm.general_plugins', name='qaic')\n"
        "entry.load()()"
    )
    assert "vllm_qaic.patch" in loaded
