import ast
import graphlib
import pkgutil
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import grimp
import pytest

HEAVY = {"vllm", "torch", "transformers", "numpy", "numba", "onnx", "onnxruntime"}
SOURCE = Path(__file__).resolve().parents[1] / "vllm_qaic"


@pytest.fixture(scope="module")
def nodes():
    """Each node of the source's syntax trees, with its file."""
    files = sorted(SOURCE.rglob("*.py"))
    assert files
    return [
        (file.relative_to(SOURCE), node)
        for file in files
        for node in ast.walk(ast.parse(file.read_bytes()))
    ]


def test_no_tuple_is_assigned_to_a_tuple(nodes):
    found = [
        f"{file}:{node.lineno}"
        for file, node in nodes
        if isinstance(node, ast.Assign)
        and isinstance(node.value, ast.Tuple)
        and any(isinstance(target, ast.Tuple) for target in node.targets)
    ]
    assert not found, f"Write one assignment a line in {', '.join(found)}"


def test_every_class_has_a_docstring(nodes):
    # Ruff asks this only of public classes.
    found = [
        f"{file}:{node.name}"
        for file, node in nodes
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert not found, f"Write a docstring for {', '.join(found)}"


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


def test_the_planner_imports_no_engine_and_no_model_library():
    assert not modules_after("import vllm_qaic.planner.plan") & {"vllm", "torch", "transformers"}


def test_no_modules_import_one_another():
    graph = grimp.build_graph("vllm_qaic", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) == len(imports)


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
