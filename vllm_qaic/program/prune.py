"""List the cache's contents and remove them, leaving alone whatever is being built."""

import json
import os
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import Timeout

from vllm_qaic.errors import CacheError
from vllm_qaic.store import (
    KINDS,
    LAST_USED,
    MANIFEST,
    Store,
    entry_lock,
    is_intact,
    remove,
    use_lock,
)


@dataclass(frozen=True)
class Item:
    """One folder in the cache, with its size in bytes and its last use in Unix time."""

    kind: str
    digest: str
    path: Path
    # An unfinished item is a build under way, or what a killed one left.
    state: Literal["ok", "damaged", "unfinished"]
    label: str
    backend: str
    size: int
    last_used: float


def list_items(store: Store) -> list[Item]:
    """List the cache's entries and unfinished builds, the most recently used first."""
    items = []
    for kind in KINDS:
        folder = store.root / kind
        for path in (*folder.glob("[0-9a-f]" * 32), *folder.glob(".staging/*.*")):
            with suppress(FileNotFoundError):  # Another process has just moved it.
                items.append(_read(kind, path))
    return sorted(items, key=lambda item: -item.last_used)


def prune(
    store: Store, max_age: float | None = None, max_size: int | None = None
) -> tuple[list[Item], list[Item]]:
    """Remove damaged and unfinished items, then the oldest entries until both limits hold.

    `max_age` is in seconds, and `max_size` in bytes. Returns the items that were removed, and those
    that stayed because a build or an engine needs them.
    """
    items = sorted(list_items(store), key=lambda item: (item.state == "ok", item.last_used))
    total = sum(item.size for item in items)
    now = time.time()
    removed: list[Item] = []
    busy: list[Item] = []
    for item in items:
        too_old = max_age is not None and now - item.last_used > max_age
        too_much = max_size is not None and (total > max_size or max_size == 0)
        if item.state == "ok" and not (too_old or too_much):
            continue
        if _discard(store, item):
            removed.append(item)
            total -= item.size
        else:
            busy.append(item)
    return removed, busy


def _read(kind: str, path: Path) -> Item:
    label = ""
    backend = ""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        manifest = json.loads((path / MANIFEST).read_bytes())
        label = str(manifest["label"])
        backend = str(manifest["key"].get("backend", ""))
    state: Literal["ok", "damaged", "unfinished"] = "unfinished"
    if path.parent.name == kind:
        state = "ok" if is_intact(path, path.name) else "damaged"
    stamp = path / LAST_USED if (path / LAST_USED).exists() else path
    size = sum(file.lstat().st_size for file in path.rglob("*") if file.is_file())
    return Item(kind, path.stem, path, state, label, backend, size, stamp.lstat().st_mtime)


def _discard(store: Store, item: Item) -> bool:
    """Remove an item, unless another process needs it. Returns whether it is gone."""
    folder = store.root / item.kind
    try:
        for name in (".locks", ".staging"):
            (folder / name).mkdir(exist_ok=True)
        with (
            entry_lock(folder, item.digest).acquire(blocking=False),
            use_lock(folder, item.digest).acquire(blocking=False),
        ):
            if item.kind == "exports" and item.state == "ok" and _is_compiling(store):
                return False
            if item.state == "damaged" and is_intact(item.path, item.digest):
                return False  # It has just been rebuilt.
            if os.path.lexists(item.path):
                # Readers take no lock, so an entry goes as it came: by one rename.
                remove(item.path.rename(folder / ".staging" / f"{item.digest}.{uuid.uuid4().hex}"))
    except Timeout:
        return False
    except OSError as error:
        raise CacheError(f"Cannot remove {item.path}: {error}") from None
    return True


def _is_compiling(store: Store) -> bool:
    """Whether any program is being built. It may be reading any export, with no lock on that."""
    folder = store.root / "programs"
    try:
        for lock in folder.glob(".locks/*"):
            with entry_lock(folder, lock.name).acquire(blocking=False):
                pass
    except Timeout:
        return True
    return False
