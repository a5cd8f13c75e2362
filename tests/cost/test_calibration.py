"""doctor --calibrate, on a stand-in whose runs follow known constants."""

import json
import re

import pytest

from vllm_qaic.cli import main
from vllm_qaic.cost.calibration import calibration_file, constants_for, save_constants
from vllm_qaic.cost.timing import Constants, fitted_constants
from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.conformance import calibrate, timing

KNOWN = Constants(0.5, 1e11, 0.25, 1e11, 8e-6, 5e9, 3e-5, 4e9, 1e-4)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CONFIG_ROOT", str(tmp_path / "config"))


def test_it_finds_the_constants_of_the_stand_in(sdk, monkeypatch, capfd):
    """The clock is the stand-in's own, so a busy host changes nothing."""
    sdk.configure(compute=False, log_runs=True, timing=("ultra", KNOWN))
    for name, value in sdk.environ.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(
        timing, "perf_counter", lambda: sum(e.get("seconds", 0) for e in sdk.events())
    )
    monkeypatch.setattr(calibrate, "WIDE", calibrate.Sizes(1, 1024, 4096, 4096))
    monkeypatch.setattr(calibrate, "NARROW", calibrate.Sizes(4, 64, 64, 64))
    assert main(["doctor", "--calibrate", "--json"]) == 0
    assert re.search(
        "within [01]%", json.loads(capfd.readouterr().out)["calibration"][-1]["detail"]
    )
    assert constants_for("ultra")[0] == pytest.approx(KNOWN, rel=0.15)
    assert constants_for("pro") == (fitted_constants(), None)
    assert not sdk.held()


def test_it_needs_a_card(capfd):
    assert main(["doctor", "--calibrate"]) == 1
    assert "times a card, and the back end is sim" in capfd.readouterr().out
    assert not calibration_file("pro").exists()


@pytest.mark.parametrize(
    ("old", "new"),
    [('"format_version": 1', '"format_version": 2'), ("0.5", "0"), ("run_s", "x"), ("}", "")],
)
def test_a_damaged_file_is_named(old, new):
    file = calibration_file("pro")
    file.parent.mkdir(parents=True)
    save_constants("pro", KNOWN, "1.22")
    text = file.read_text()
    file.write_text(text, encoding="utf-8-sig")
    assert constants_for("pro") == (KNOWN, file)
    file.write_text(text.replace(old, new))
    with pytest.raises(ConfigError, match=r"timing-pro\.json"):
        constants_for("pro")
