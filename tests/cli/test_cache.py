import os
import subprocess
import sys
import time

import pytest
import vllm.envs

from vllm_qaic.store import default_store


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    return default_store()


def add(cache, label, days=0, kind="programs", during=lambda: None):
    def build(folder):
        (folder / "data").write_bytes(bytes(2**20))
        during()

    path = cache.get_or_build(kind, {"name": label}, build, label=label).path
    os.utime(path / "last_used", (time.time() - days * 86400,) * 2)
    return path


def labels(command):
    return [item["label"] for item in command("cache", "list", "--json").json["items"]]


@pytest.mark.parametrize("variable", ["VLLM_CACHE_ROOT", "XDG_CACHE_HOME", "HOME"])
def test_the_root_is_vllms(variable, monkeypatch, tmp_path):
    monkeypatch.delenv("VLLM_CACHE_ROOT")
    monkeypatch.setenv(variable, str(tmp_path))
    assert str(default_store().root.parent) == vllm.envs.environment_variables["VLLM_CACHE_ROOT"]()


@pytest.mark.parametrize(
    ("words", "left"),
    [
        ("prune", ["new", "middle", "old"]),
        ("prune --older-than 7d", ["new", "middle"]),
        ("prune --max-size 1.5M", ["new"]),
        ("prune --older-than 1h --max-size 1G", ["new"]),
        ("clear", []),
    ],
)
def test_the_least_recently_used_go_first(command, cache, words, left):
    for label, days in (("middle", 3), ("old", 30), ("new", 0)):
        add(cache, label, days)
    assert command("cache", *words.split()).code == 0
    assert labels(command) == left


def test_prune_removes_the_damaged_and_the_abandoned(command, cache):
    add(cache, "good")
    (add(cache, "bad") / "data").write_bytes(b"short")
    (cache.root / "programs" / ".staging" / f"{'0' * 32}.killed").mkdir()
    assert "damaged" in command("cache", "list").out
    removed = command("cache", "prune", "--json").json["removed"]
    assert sorted(item["state"] for item in removed) == ["damaged", "unfinished"]
    assert labels(command) == ["good"]


def test_clear_spares_a_build_and_the_export_that_it_reads(command, cache):
    add(cache, "export", 1, kind="exports")
    add(cache, "other")
    reports = []
    built = add(cache, "built", during=lambda: reports.append(command("cache", "clear", "--json")))
    assert [item["state"] for item in reports[0].json["in_use"]] == ["unfinished", "ok"]
    assert (built / "data").is_file()
    assert labels(command) == ["built", "export"]


def test_a_size_needs_its_unit(command, cache):
    add(cache, "kept")
    with pytest.raises(SystemExit, match="2"):
        command("cache", "prune", "--max-size", "80")
    assert labels(command) == ["kept"]


@pytest.mark.parametrize("words", ["--help", "plan --help", "cache list"])
def test_light_commands_import_nothing_heavy(cache, words):
    argv = [sys.executable, "-X", "importtime", "-m", "vllm_qaic.cli", *words.split()]
    log = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
    imported = {line.split()[-1] for line in log.splitlines()}
    assert "vllm_qaic.cli" in imported
    assert not imported & {"vllm", "torch", "transformers", "numpy"}
