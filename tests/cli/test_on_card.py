"""The command on the card back end, over the stand-in SDK."""

import os
from unittest import mock

import pytest

from tests.cli.test_compile import TINY
from tests.cli.test_doctor import named
from tests.stand_in import install


@pytest.fixture
def sdk(sdk):
    with mock.patch.dict(os.environ, sdk.environ):
        yield sdk


def test_a_chip_that_is_not_ready_is_named(command, sdk):
    with sdk.fault("not_ready"):
        result = command("doctor", "--json")
    assert result.code == 1
    assert "group `qaic`" in named(result.json["checks"], "fail")["QID 0"]


def test_self_test_passes_on_the_stand_in(command, sdk):
    result = command("doctor", "--self-test", "--json")
    assert result.code == 0, result.out
    assert set(named(result.json["self_test"], "skipped")) <= {"waiting releases the GIL"}
    assert {"QID 0", "QID 1", "qaicrt"} <= set(named(result.json["checks"], "pass"))


def test_a_host_with_no_card_builds_for_one(command, tiny, tmp_path):
    with mock.patch.dict(os.environ, install(tmp_path / "sdk", chips=0).environ):
        result = command(
            "compile", tiny("llama"), *TINY, "-tp", 2, "-o", tmp_path / "out", "--json"
        )
    assert result.code == 0, result.err
    assert (result.json["backend"], result.json["chips"]) == ("card", 2)
    assert (tmp_path / "out" / "programqpc.bin").is_file()
