import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints.edits import flip_a_bit
from vllm_qaic import store as store_module
from vllm_qaic.errors import CacheError
from vllm_qaic.store import Store

KEY = {"weights": "abc", "shapes": [1, 128]}
WEIGHTS = "data/weights.bin"
# Large enough to be known by its times.
CONTENT = b"weights" * 2**18

CHILD = """
import logging, os, resource, sys
from pathlib import Path
from vllm_qaic.errors import CacheError
from vllm_qaic.store import Store

logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message)s")

def build(folder):
    (folder / "blob").write_bytes(bytes({size}))
    print("building")
    sys.stdin.readline()

os.chdir(sys.argv[1])
store = Store(Path())
store.root = Path()  # Relative, for a child that may not enter the folders above.
{prepare}
try:
    print(store.get_or_build("exports", {key}, build, label="tiny").hit)
except CacheError as error:
    print(error)
"""
# Permissions do not bind root.
UNPRIVILEGED = "os.getuid() == 0 and os.setuid(65534)"


def build(folder):
    (folder / "data").mkdir()
    (folder / WEIGHTS).write_bytes(CONTENT)


def get(store, key=KEY):
    return store.get_or_build("exports", key, build, label="tiny")


def staged(store):
    return list(store.root.glob("*/.staging/*"))


@pytest.fixture
def store(tmp_path):
    (tmp_path / "qaic").mkdir()
    return Store(tmp_path / "qaic")


@pytest.fixture
def start(store):
    """Starts a process that asks for KEY, and whose build pauses until it reads a line."""
    children = []

    def start(prepare="", size=4096):
        code = CHILD.format(prepare=prepare, key=KEY, size=size)
        command = [sys.executable, "-u", "-c", code, store.root]
        pipe = subprocess.PIPE
        children.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files whose content the store reads."""
    names, hash_file = [], store_module.hash_file
    monkeypatch.setattr(store_module, "hash_file", lambda p: names.append(p.name) or hash_file(p))
    return names


def test_miss_then_hit_without_reading_files(store, hashed):
    assert store.find("exports", KEY) is None
    first = get(store)
    hashed.clear()
    os.utime(first.path / "last_used", (0, 0))
    second = get(store, dict(reversed(KEY.items())))
    assert (first.hit, second.hit, second.path, hashed) == (False, True, first.path, [])
    assert (second.path / "last_used").stat().st_mtime > 0
    manifest = json.loads((second.path / "manifest.json").read_text())
    assert (manifest["key"], manifest["label"], [*manifest["files"]]) == (KEY, "tiny", [WEIGHTS])


def test_kind_key_and_format_version_each_separate_entries(store, monkeypatch):
    get(store)
    assert store.find("programs", KEY) is None
    assert store.find("exports", {**KEY, "weights": "abd"}) is None
    monkeypatch.setattr(store_module, "FORMAT_VERSION", store_module.FORMAT_VERSION + 1)
    assert store.find("exports", KEY) is None


def drop_file_list(path):
    path.write_text(json.dumps({**json.loads(path.read_text()), "files": {}}))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (WEIGHTS, lambda path: os.truncate(path, 3)),
        (WEIGHTS, lambda path: path.write_bytes(CONTENT.upper())),
        (WEIGHTS, flip_a_bit),
        (WEIGHTS, Path.unlink),
        ("manifest.json", lambda path: os.truncate(path, 40)),
        ("manifest.json", lambda path: path.write_text("[]")),
        ("manifest.json", lambda path: path.write_bytes(b"\xff\x00\xfe")),
        ("manifest.json", drop_file_list),
        ("manifest.json", Path.unlink),
    ],
)
def test_damaged_entry_is_rebuilt(store, name, damage):
    damage(get(store).path / name)
    assert store.find("exports", KEY) is None
    entry = get(store)
    assert not entry.hit and (entry.path / WEIGHTS).read_bytes() == CONTENT
    assert get(store).hit


def test_entry_under_another_name_is_not_trusted(store):
    entry = get(store)
    entry.path.rename(entry.path.with_name(store.digest({"other": 1})))
    assert store.find("exports", {"other": 1}) is None


def test_copied_cache_is_hashed_once(store, tmp_path, hashed):
    get(store)
    copy = Store(shutil.copytree(store.root, tmp_path / "copy", copy_function=shutil.copyfile))
    hashed.clear()
    assert get(copy).hit and get(copy).hit
    assert hashed == ["weights.bin"]


def test_program_may_link_an_export(store, hashed):
    export = get(store)
    store.get_or_build(
        "programs", KEY, lambda folder: os.link(export.path / WEIGHTS, folder / "w"), label="tiny"
    )
    # The new link has changed the file's ctime, so it is read once more.
    assert get(store).hit
    hashed.clear()
    assert get(store).hit and not hashed
    shutil.rmtree(export.path)
    assert (store.find("programs", KEY).path / "w").read_bytes() == CONTENT


def test_failed_build_keeps_its_own_error_and_leaves_nothing(store):
    def fail(folder):
        build(folder)
        (folder / "missing checkpoint").read_bytes()

    with pytest.raises(FileNotFoundError):
        store.get_or_build("exports", KEY, fail, label="tiny")
    assert not staged(store) and not get(store).hit


@pytest.mark.parametrize("next_key", [KEY, {"other": 1}])
def test_killed_build_is_not_trusted_and_is_swept(store, start, next_key):
    child = start()
    assert child.stdout.readline() == "building\n"
    child.kill()
    child.wait()
    assert staged(store) and store.find("exports", KEY) is None
    assert not get(store, next_key).hit and not staged(store)


def test_two_processes_build_once(store, start):
    builder = start()
    assert builder.stdout.readline() == "building\n"
    waiter = start()
    assert waiter.stdout.readline().startswith("Waiting for another process to build tiny")
    get(store, {"other": 1})  # Its sweep must spare the build in progress.
    assert builder.communicate("\n")[0] == "False\n"
    assert waiter.communicate("\n")[0] == "True\n"
    assert (get(store).path / "blob").stat().st_size == 4096


@pytest.mark.parametrize("size", [4096, 1], ids=["in the build", "in the manifest"])
def test_full_disk(store, start, size):
    child = start("resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))", size)
    assert "VLLM_CACHE_ROOT" in child.communicate("\n")[0]
    assert not staged(store) and not get(store).hit


def test_root_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CacheError, match=f"{tmp_path}/file/qaic.*VLLM_CACHE_ROOT"):
        get(Store(tmp_path / "file" / "qaic"))


@pytest.mark.parametrize(("key", "output"), [(KEY, "True\n"), ({"other": 1}, "VLLM_CACHE_ROOT")])
def test_read_only_cache_hits_but_does_not_build(store, start, key, output):
    os.utime(get(store, key).path / WEIGHTS)
    paths = [store.root, *store.root.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    try:
        assert output in start(UNPRIVILEGED).communicate("\n")[0]
    finally:
        for path in paths:
            path.chmod(0o755)
