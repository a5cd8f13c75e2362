"""The on-disk cache of exports and programs.

    ROOT/KIND/DIGEST/            an entry: the built files, manifest.json and last_used
    ROOT/KIND/.staging/DIGEST.*  a build in progress, or what a killed one left
    ROOT/KIND/.locks/DIGEST      held by whoever builds that entry
    ROOT/KIND/.locks/DIGEST.used shared by the engines that still need it

An entry appears by one rename, so readers take no lock.
"""

import errno
import fcntl
import functools
import hashlib
import json
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from filelock import FileLock, Timeout

from vllm_qaic.errors import CacheError

# Under "vllm", so that vLLM's handler and log level apply.
logger = logging.getLogger(f"vllm.{__name__}")

JSON: TypeAlias = "bool | int | float | str | Sequence[JSON] | Mapping[str, JSON] | None"

FORMAT_VERSION = 1
KINDS = ("exports", "programs", "adapters", "calibrations", "trials", "digests")
MANIFEST = "manifest.json"
LAST_USED = "last_used"

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FULL_BELOW_BYTES = 2**20
# A smaller file is hashed at every check, which costs less than trusting a coarse clock.
_STAMPED_FROM_BYTES = 2**20
_HELD: dict[Path, int] = {}


@dataclass(frozen=True)
class Entry:
    """A cache entry's folder and name. `hit` is False if it has just been built."""

    path: Path
    digest: str
    hit: bool


class Store:
    """A cache of built folders, each named by the hash of its key. Processes may share one."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def digest(self, key: Mapping[str, JSON]) -> str:
        """The name of the entry for a key."""
        return hash_json([FORMAT_VERSION, dict(key)])[:32]

    def find(self, kind: str, key: Mapping[str, JSON]) -> Entry | None:
        """The entry for key, if there is one and it is intact. Needs no write access."""
        digest = self.digest(key)
        path = self._folder(kind) / digest
        if not is_intact(path, digest):
            return None
        with suppress(OSError):
            (path / LAST_USED).touch()
        return Entry(path, digest, hit=True)

    def get_or_build(
        self, kind: str, key: Mapping[str, JSON], build: Callable[[Path], None], *, label: str
    ) -> Entry:
        """Find the entry for a key, or else build it, waiting for any process that is doing so.

        `build` fills an empty folder, which becomes the entry by a rename. `label` describes the
        entry to users.
        """
        if entry := self.find(kind, key):
            return entry
        folder = self._folder(kind)
        digest = self.digest(key)
        path = folder / digest
        with self._locked(folder, digest, label):
            if entry := self.find(kind, key):
                return entry
            with self._writing():
                if os.path.lexists(path):
                    logger.warning("Rebuilding the damaged cache entry %s.", path)
                    remove(path)
                _remove_stale_staging(folder, digest)
                # A new name each time: a killed build's compiler may still write to the old one.
                staging = folder / ".staging" / f"{digest}.{uuid.uuid4().hex}"
                staging.mkdir(parents=True)
            try:
                self._run(build, staging)
                with self._writing():
                    _seal(staging, {"digest": digest, "key": dict(key), "label": label})
                    staging.rename(path)
                    _fsync(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
        return Entry(path, digest, hit=False)

    def file_digests(self, files: Sequence[Path], *, label: str) -> list[str]:
        """The SHA-256 of each file. Large ones are read again only after they have changed."""

        def write(folder: Path) -> None:
            (folder / "sha256").write_text("\n".join(hash_files(files)))

        if not any(map(_is_large, files)):
            return hash_files(files)
        key = {"files": [file_stamp(file) for file in files]}
        try:
            entry = self.get_or_build("digests", key, write, label=label)
        except CacheError:  # A cache that holds the program already may be read-only.
            return hash_files(files)
        return (entry.path / "sha256").read_text().split()

    @contextmanager
    def scratch(self) -> Iterator["Store"]:
        """A store on the same disk, whose entries last only for the block."""
        folder = self._folder("trials")
        name = uuid.uuid4().hex
        # With its lock held, no other process takes it for what a killed build left.
        with self._locked(folder, name, "scratch"):
            root = folder / ".staging" / f"{name}.scratch"
            try:
                yield Store(root)
            finally:
                shutil.rmtree(root, ignore_errors=True)
        Path(entry_lock(folder, name).lock_file).unlink(missing_ok=True)

    def hold(self, path: Path) -> None:
        """Keep `vllm-qaic cache` from removing an entry while this process lives."""
        if path not in _HELD:
            lock = use_lock(path.parent, path.name)
            _HELD[path] = os.open(lock.lock_file, os.O_CREAT | os.O_RDONLY, 0o644)
            fcntl.flock(_HELD[path], fcntl.LOCK_SH)

    def free_bytes(self) -> int:
        """The room on the cache's disk, once what killed builds left is removed."""
        for kind in KINDS:
            _remove_stale_staging(self.root / kind, held_digest="")
        existing = next(path for path in (self.root, *self.root.parents) if os.path.exists(path))
        return shutil.disk_usage(existing).free

    def _folder(self, kind: str) -> Path:
        if kind not in KINDS:
            raise ValueError(f"kind is {kind!r}, but must be one of {KINDS}")
        return self.root / kind

    @contextmanager
    def _locked(self, folder: Path, digest: str, label: str) -> Iterator[None]:
        with self._writing():
            (folder / ".locks").mkdir(parents=True, exist_ok=True)
            lock = entry_lock(folder, digest)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                logger.info("Waiting for another process to build %s (%s).", label, folder / digest)
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _run(self, build: Callable[[Path], None], staging: Path) -> None:
        try:
            build(staging)
        except Exception as error:
            # Compilers and native libraries report a full disk in their own ways, with no errno.
            no_room = isinstance(error, OSError) and error.errno in _NO_ROOM
            if no_room or shutil.disk_usage(self.root).free < _FULL_BELOW_BYTES:
                raise self._unwritable(error) from error
            raise

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._unwritable(error) from error

    def _unwritable(self, cause: Exception) -> CacheError:
        return CacheError(
            f"Cannot write to the cache in {self.root}: {cause}. "
            "Make room there, or set VLLM_CACHE_ROOT to a writable folder with enough space."
        )


def default_store() -> Store:
    """The cache that engines use. It is found as vllm.envs does, which would import torch."""
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    root = os.environ.get("VLLM_CACHE_ROOT", os.path.join(caches, "vllm"))
    return Store(Path(root).expanduser() / "qaic")


def entry_lock(folder: Path, digest: str) -> FileLock:
    """The lock that a process holds while it builds or removes an entry."""
    return FileLock(folder / ".locks" / digest)


def use_lock(folder: Path, digest: str) -> FileLock:
    """The lock that the processes which use an entry share, so that it is not pruned.

    It is not the builder's lock, or no process could rebuild a damaged entry that another uses.
    """
    return entry_lock(folder, f"{digest}.used")


def _remove_stale_staging(folder: Path, held_digest: str) -> None:
    """Remove what killed builds left: staging folders whose lock no other process holds."""
    for staging in list(folder.glob(".staging/*.*")):
        if staging.stem == held_digest:
            shutil.rmtree(staging, ignore_errors=True)
            continue
        with suppress(OSError), entry_lock(folder, staging.stem).acquire(blocking=False):
            shutil.rmtree(staging)


def remove(path: Path) -> None:
    """Delete a folder with its contents, a file, or a link without what it points to."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _seal(staging: Path, description: Mapping[str, object]) -> None:
    """Record the built files in a manifest, and put everything on the disk."""
    files: dict[str, dict[str, int | str]] = {}
    paths = sorted(staging.rglob("*"))
    for path in paths:
        name = path.relative_to(staging).as_posix()
        if name in (MANIFEST, LAST_USED):
            raise ValueError(f"A build may not write {name}: the store uses that name")
        if path.is_file():
            _backdate(path)
            stat = path.stat()
            files[name] = {"size": stat.st_size, **_times(stat)}
    # The disk works while the files are hashed.
    with ThreadPoolExecutor(1) as disk:
        flushed = disk.map(_fsync, paths)
        for name, record in files.items():
            record["sha256"] = hash_file(staging / name)
        list(flushed)
    (staging / LAST_USED).touch()
    _write_manifest(staging, {"format_version": FORMAT_VERSION, **description, "files": files})
    _fsync(staging)


def _backdate(path: Path) -> None:
    """Set a file's mtime back, so that even a coarse clock shows a write just after the build."""
    stat = path.lstat()
    if stat.st_nlink == 1 and not path.is_symlink():  # A linked file's mtime is not ours to change.
        os.utime(path, (stat.st_atime, int(stat.st_mtime) - 2))


def is_intact(path: Path, digest: str) -> bool:
    """Whether an entry's files match its manifest.

    A large file is hashed only if its times changed.
    """
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest.pop("checksum") != hash_json(manifest) or manifest["digest"] != digest:
            return False
        was_copied = False
        for name, record in manifest["files"].items():
            stat = (path / name).stat()
            if stat.st_size != record["size"]:
                return False
            was_touched = not _times(stat).items() <= record.items()
            if was_touched or stat.st_size < _STAMPED_FROM_BYTES:
                if hash_file(path / name) != record["sha256"]:
                    return False
                record.update(_times(stat))
                was_copied |= was_touched
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False
    if was_copied:
        # So that a copy is hashed once, not at every start.
        with suppress(OSError):
            _write_manifest(path, manifest)
    return True


def recorded_digests(path: Path) -> list[str] | None:
    """The SHA-256 of an entry's files as they were written. None if its manifest is damaged."""
    try:
        files = json.loads((path / MANIFEST).read_bytes())["files"]
        return [file["sha256"] for file in files.values()]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def _times(stat: os.stat_result) -> dict[str, int]:
    """A file's mtime and ctime.

    No program can set ctime, so it shows a write that kept the mtime.
    """
    return {"mtime_ns": stat.st_mtime_ns, "ctime_ns": stat.st_ctime_ns}


def file_stamp(file: Path) -> list[str | int]:
    """A file's path, size and times, which change whenever its content may have."""
    stat = file.stat()
    return [str(file.resolve()), stat.st_size, *_times(stat).values()]


def _write_manifest(folder: Path, manifest: Mapping[str, object]) -> None:
    temporary = folder / f".{MANIFEST}.{uuid.uuid4().hex}"
    # Hashed as it will be read back: JSON turns a nested dict's int keys into strings.
    manifest = json.loads(json.dumps(manifest))
    try:
        temporary.write_text(json.dumps({**manifest, "checksum": hash_json(manifest)}, indent=1))
        _fsync(temporary)
        temporary.replace(folder / MANIFEST)
    finally:
        temporary.unlink(missing_ok=True)


def hash_json(value: object) -> str:
    """The SHA-256 of a value as JSON, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """The SHA-256 of a file. The process reads a large one again only after it has changed."""
    return _hash_stamped(path, *file_stamp(path)) if _is_large(path) else _hash(path)


def hash_files(paths: Sequence[Path]) -> list[str]:
    """The SHA-256 of each file, computed in parallel."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(hash_file, paths))


def _is_large(path: Path) -> bool:
    return path.stat().st_size >= _STAMPED_FROM_BYTES


@functools.cache
def _hash_stamped(path: Path, *stamp: object) -> str:
    """Remember a hash in the process, since a read-only cache cannot record it."""
    return _hash(path)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
