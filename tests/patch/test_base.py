import dataclasses
import pkgutil
import sys
import types

import pytest
import vllm.platforms
from vllm.platforms.interface import UnspecifiedPlatform

import vllm_qaic.patch
from tests.releases import needs_the_pinned_release
from vllm_qaic.errors import PatchError
from vllm_qaic.patch.base import SWAPS, Patch
from vllm_qaic.patch.engines import SERVERS


def add_one(module):
    double = module.double
    return {"double": lambda x: double(x) + 1}


PATCH = Patch("patch_toy", "toy_target", {"double": "x"}, "why", "never", add_one)


@pytest.fixture
def toy(monkeypatch):
    module = types.ModuleType("toy_target")
    module.double = lambda x: 2 * x
    monkeypatch.setitem(sys.modules, "toy_target", module)
    yield module
    SWAPS.pop(PATCH.name, None)


def test_every_patch_is_active_or_not_needed():
    modules = {module.name for module in pkgutil.iter_modules(vllm_qaic.patch.__path__)}
    states = vllm_qaic.patch.states()
    assert {state.name for state in states} == modules - {"base", "engines", "request_scope"}
    for patch, state in zip(vllm_qaic.patch.PATCHES, states, strict=True):
        assert not state.broken and patch.apply() == state
    inactive = {state.name.removeprefix("patch_") for state in states if not state.active}
    assert inactive <= {
        "block_drafts",
        "block_table",
        "rejection_sampler",
        "suffix_decoding",
        "embeddings_only",
        "video_loader",
    }
    needs_the_pinned_release("later releases lack the targets of those patches")
    assert not inactive


def test_an_optional_module_may_be_gone_and_its_targets_may_not(toy):
    patch = dataclasses.replace(PATCH, required=True, module_is_optional=True)
    assert not dataclasses.replace(patch, module="vllm.gone").apply().active
    del toy.double
    with pytest.raises(PatchError, match="required"):
        patch.apply()


def test_applying_twice_wraps_once(toy):
    assert PATCH.apply().active and PATCH.apply().active
    assert toy.double(5) == 11


@pytest.mark.parametrize(
    "change",
    [
        {"module": "vllm.gone.gone"},
        {"targets": {"double": "x", "gone": None}},
        {"targets": {"vllm.gone:double": None}},
    ],
)
def test_an_absent_target_is_an_error_only_if_the_patch_is_required(toy, change):
    with pytest.raises(PatchError, match=r"patch_toy.*is required.*gone"):
        dataclasses.replace(PATCH, required=True, **change).apply()
    state = dataclasses.replace(PATCH, **change).apply()
    assert not state.active and "gone" in state.reason
    assert toy.double(5) == 10


def test_broken_import_is_not_taken_for_absence(tmp_path, monkeypatch):
    (tmp_path / "toy_target.py").write_text("import a_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(PatchError, match=r"patch_toy.*a_missing_dependency"):
        PATCH.apply()


def test_changed_signature_names_the_patch(toy):
    toy.double = lambda x, times=2: times * x
    with pytest.raises(PatchError, match=r"patch_toy.*\(x, times\)"):
        PATCH.apply()
    assert toy.double(5) == 10


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"module": "vllm.gone", "required": True}, "vllm.gone"),
        ({"targets": {"renamed": None}, "required": True}, "renamed"),
        ({"targets": {"double": "x times"}}, "times"),
        ({"module": "toy_with_a_bad_import"}, "a_missing_dependency"),
        ({"build": lambda toy: add_one(toy) | {"moved": None}}, "moved"),
    ],
)
def test_a_patch_that_only_some_engines_use_breaks_without_raising(
    toy, tmp_path, monkeypatch, change, named
):
    (tmp_path / "toy_with_a_bad_import.py").write_text("import a_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    state = dataclasses.replace(PATCH, used_by=SERVERS, **change).apply()
    assert state.broken and not state.active and named in state.reason
    assert toy.double(5) == 10


def test_another_platform_is_left_alone(toy, monkeypatch):
    monkeypatch.setattr(vllm.platforms, "current_platform", UnspecifiedPlatform())
    state = PATCH.apply()
    assert not state.active and "another platform" in state.reason
    assert toy.double(5) == 10
