import sys

import vllm_qaic.patch
from tests.patch.switch import broken
from vllm_qaic.backends.sim.caches import Caches
from vllm_qaic.backends.sim.device import SimDevice
from vllm_qaic.tools.conformance import self_test


def named(checks, result):
    return {check["name"]: check["detail"] for check in checks if check["result"] == result}


def only_probes(monkeypatch, *words):
    """Keep those with one of these words in their name, which saves building the others' models."""
    kept = {name: run for name, run in self_test.PROBES.items() if any(w in name for w in words)}
    monkeypatch.setattr(self_test, "PROBES", kept)


def test_a_host_with_no_sdk_is_healthy(command, monkeypatch, tmp_path):
    result = command("doctor")
    assert result.code == 0
    assert "sim: no SDK" in result.out
    assert len([line for line in result.out.splitlines() if "patch" in line]) == 1


def test_patches_are_listed_on_request_and_a_broken_one_always(command):
    def listed(*flags):
        checks = command("doctor", "--json", *flags).json["checks"]
        return {c["name"]: c["result"] for c in checks if c["name"].startswith("patch_")}

    assert [*listed("--patches")] == [patch.name for patch in vllm_qaic.patch.PATCHES]
    with broken("patch_transcription"):
        assert listed() == {"patch_transcription": "fail"}


def test_a_broken_sdk_and_broken_patches_are_both_reported(command, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_QAIC_SDK_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "vllm_qaic.patch", None)
    result = command("doctor", "--json")
    failed = named(result.json["checks"], "fail")
    assert (result.code, set(failed)) == (1, {"plugin", "SDK", "back end"})
    assert "apps.xml" in failed["SDK"]


def test_a_bad_variable_is_reported(command, monkeypatch):
    monkeypatch.setenv("VLLM_QAIC_BACKEND", "gpu")
    failed = named(command("doctor", "--json").json["checks"], "fail")
    assert "VLLM_QAIC_BACKEND" in failed["settings"]


def test_self_test_names_just_the_assumptions_that_fail(command, monkeypatch):
    monkeypatch.setattr(Caches, "apply", lambda self, transfer: None)
    only_probes(monkeypatch, "slices", "state", "logits")
    result = command("doctor", "--self-test", "--json")
    assert result.code == 1
    assert set(named(result.json["self_test"], "fail")) == {
        "slices move to another slot",
        "slices move to a program of other shapes",
        "MXINT8 slices move to another slot",
    }


def test_self_test_finds_wrong_logits_and_stray_writes(command, monkeypatch):
    stock = SimDevice._compute

    def faulty(self, runs):
        results = stock(self, runs)
        for run, result in zip(runs, results, strict=True):
            result.logits[:, 7] += 0.1
            for slot in run.batch_index[run.lengths < run.shape.seq_len, 0]:
                self._caches.arrays["past_value.0"][slot, :, 9] = 0
        return results

    monkeypatch.setattr(SimDevice, "_compute", faulty)
    only_probes(monkeypatch, "logits", "padded", "idle")
    failed = named(command("doctor", "--self-test", "--json").json["self_test"], "fail")
    assert set(failed) >= {
        "logits match transformers",
        "padded writes are dropped",
        "idle rows change nothing",
    }
