"""vllm-qaic cache: list, prune or clear the exports and programs on disk."""

import argparse
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime

from vllm_qaic.cli.output import Report, Subparsers, add_command, table
from vllm_qaic.program.prune import Item, list_items, prune
from vllm_qaic.store import default_store

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def add_parser(commands: Subparsers) -> None:
    """Add `cache`, with its actions list, prune and clear."""
    parser = commands.add_parser("cache", help="list, prune or clear exports and programs")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    add_command(actions, "list", _list, "show every entry, the most recently used first")
    pruning = add_command(actions, "prune", _prune, "remove damaged, unfinished and old entries")
    pruning.add_argument(
        "--older-than",
        metavar="AGE",
        type=_quantity(_SECONDS),
        help="also remove entries unused for this long, such as 12h or 30d",
    )
    pruning.add_argument(
        "--max-size",
        metavar="SIZE",
        type=_quantity(_BYTES),
        help="also remove the least recently used, down to a size such as 500M or 80G",
    )
    clearing = add_command(actions, "clear", _prune, "remove all that is not in use")
    clearing.set_defaults(older_than=None, max_size=0)


def _quantity(units: Mapping[str, int]) -> Callable[[str], int]:
    def parse(text: str) -> int:
        match = re.fullmatch(rf"(\d+(?:\.\d+)?)([{''.join(units)}])", text)
        if match is None:
            raise argparse.ArgumentTypeError(
                f"{text!r} must be a number and then one of {', '.join(units)}"
            )
        return int(float(match[1]) * units[match[2]])

    return parse


def _list(args: argparse.Namespace) -> Report:
    store = default_store()
    items = list_items(store)
    rows = [("KIND", "DIGEST", "STATE", "SIZE", "LAST USED", "BACK END", "MODEL")]
    for item in items:
        used = f"{datetime.fromtimestamp(item.last_used):%Y-%m-%d %H:%M}"
        size = _size(item.size)
        rows.append((item.kind, item.digest[:12], item.state, size, used, item.backend, item.label))
    data = {"root": store.root, "bytes": sum(item.size for item in items), "items": _data(items)}
    total = f"{_count(items)} in {store.root}"
    return Report(data, f"{table(rows)}\n{total}" if items else total)


def _prune(args: argparse.Namespace) -> Report:
    store = default_store()
    removed, busy = prune(store, args.older_than, args.max_size)
    text = f"Removed {_count(removed)} from {store.root}"
    if busy:
        text += f"\nKept {_count(busy)} that a build or an engine is using."
    return Report({"root": store.root, "removed": _data(removed), "in_use": _data(busy)}, text)


def _data(items: Sequence[Item]) -> list[dict[str, object]]:
    return [dataclasses.asdict(item) for item in items]


def _count(items: Sequence[Item]) -> str:
    return f"{len(items)} item(s) ({_size(sum(item.size for item in items))})"


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
