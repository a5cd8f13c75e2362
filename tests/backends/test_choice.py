"""`auto` serves on the CPU only where nothing says that a card was meant."""

import pytest

from tests.devices import config_of
from vllm_qaic import backends
from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import ConfigError

pytestmark = pytest.mark.skipif(QaicConfig.device.sdk_dir.is_dir(), reason="this host has an SDK")


@pytest.mark.parametrize(
    ("vendors", "stops"),
    [((), False), (["0x8086"], False), (["0x17cb"], True), (["0x8086", None], True)],
    ids=["no device", "a laptop's NPU", "a card", "a container that hides /sys"],
)
def test_a_card_with_no_sdk_stops_auto(vendors, stops, tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "ACCELERATORS", tmp_path / "dev")
    monkeypatch.setattr(backends, "ACCELERATOR_CLASS", tmp_path / "sys")
    for number, vendor in enumerate(vendors):
        (tmp_path / f"dev/accel{number}").mkdir(parents=True)
        if vendor:
            (device := tmp_path / f"sys/accel{number}/device").mkdir(parents=True)
            (device / "vendor").write_text(f"{vendor}\n")
    assert backends.select_backend(config_of(backend="sim")).name == "sim"
    if not stops:
        assert backends.select_backend(QaicConfig()).name == "sim"
        return
    with pytest.raises(ConfigError, match="VLLM_QAIC_BACKEND=sim"):
        backends.select_backend(QaicConfig())


def test_an_sdk_folder_that_is_named_and_absent_stops_auto(tmp_path):
    with pytest.raises(ConfigError, match="VLLM_QAIC_SDK_DIR is set"):
        backends.select_backend(config_of(sdk_dir=tmp_path / "typo"))
