"""Doctor's checks of the host, over the stand-in SDK and a file in place of the driver's."""

import resource
from types import SimpleNamespace

import pytest

from tests.cli.test_doctor import named
from tests.stand_in import install
from vllm_qaic.backends.card.chips import parse_chips
from vllm_qaic.backends.card.sdk import Sdk
from vllm_qaic.tools.conformance import host_settings

P2P, TIMEOUT, FILES = "PCIe peer-to-peer", "response timeout", "open files"


@pytest.fixture
def doctor(command, tmp_path, monkeypatch):
    """By default the host is as a new one: nothing has been set."""

    def run(p2p=False, seconds="60\n", files=(1024, 2**20), **hardware):
        sdk = install(tmp_path / "sdk", **hardware)
        sdk.configure(p2p=p2p)
        for name, value in sdk.environ.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(host_settings, "TIMEOUT_FILE", tmp_path / "timeout")
        if seconds is not None:
            host_settings.TIMEOUT_FILE.write_text(seconds)
        monkeypatch.setattr(resource, "getrlimit", lambda _: files)
        with sdk.activate():
            result = command("doctor", "--json")
        return result.code, result.json["checks"]

    return run


def test_one_chip_needs_no_setting(doctor):
    code, checks = doctor(chips=1, cores=14)
    skipped = named(checks, "skipped")
    assert code == 0 and {P2P, TIMEOUT} <= set(skipped)
    assert "`ulimit -n 1048576`" in skipped[FILES]
    assert "(AI 100 Standard)" in named(checks, "pass")["QID 0"]


def test_two_ultras_get_the_fixes(doctor):
    code, checks = doctor(chips=8, files=(1024, 4096))
    failed = named(checks, "fail")
    assert (code, set(failed)) == (1, {P2P, TIMEOUT})
    for words in ("-a -d 0 -d 1 -d 2 -d 3`", "-a -d 4 -d 5 -d 6 -d 7`", "isolation"):
        assert words in failed[P2P]
    assert "It is 60 s" in failed[TIMEOUT] and "echo 2600" in failed[TIMEOUT]
    assert "limits.conf" in named(checks, "skipped")[FILES]
    assert "(AI 100 Ultra)" in named(checks, "pass")["QID 7"]


def test_an_ai_080_ultra_that_is_set_up_passes(doctor):
    code, checks = doctor(True, "2600\n", (resource.RLIM_INFINITY,) * 2, cores=8)
    passed = named(checks, "pass")
    assert code == 0 and {P2P, TIMEOUT, FILES, "Python"} <= set(passed)
    assert "(AI 080 Ultra)" in passed["QID 3"]


@pytest.mark.parametrize("seconds", [None, "soon"])
def test_a_timeout_that_cannot_be_read_is_no_failure(doctor, seconds):
    code, checks = doctor(True, seconds)
    assert code == 0 and "echo 2600" in named(checks, "skipped")[TIMEOUT]


@pytest.mark.parametrize(
    ("serial", "script", "words"),
    [
        ("A", "echo P2P-; exit 1", "may need root"),
        ("A", "echo P2P+ P2P-", "shows both"),
        ("A", "echo P2P-capable", "shows neither"),
        ("", "echo P2P-", "only several chips of an Ultra"),
    ],
)
def test_unclear_links_are_no_failure(tmp_path, serial, script, words):
    install(tmp_path)
    sdk = Sdk.find(tmp_path)
    sdk.util.write_text(f"#!/bin/sh\n{script}\n")
    chips = parse_chips("".join(f"QID {n}\nBoard serial:{serial}\n" for n in range(2)))
    check = host_settings.peer_to_peer(sdk, chips)
    assert check.result == "skipped" and words in check.detail


@pytest.mark.parametrize(
    ("minor", "has_runtime", "result"),
    [(12, False, "pass"), (13, False, "fail"), (13, True, "pass")],
)
def test_a_new_python_fails_only_without_the_runtime(monkeypatch, minor, has_runtime, result):
    monkeypatch.setattr(host_settings, "sys", SimpleNamespace(version_info=(3, minor, 1)))
    assert host_settings.python_version(has_runtime).result == result
