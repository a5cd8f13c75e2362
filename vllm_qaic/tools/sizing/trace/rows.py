"""Find the time, the lengths and the prefix in each row of a CSV or JSON Lines file."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

# Names are compared in lower case, and without spaces or underscores. The first that a file has
# counts. They include those of the Azure, Mooncake, BurstGPT and Vidur traces.
_TIME = "time_s time_ms timestamp_s timestamp_ms time timestamp arrival_time arrived_at"
_INPUT = "input_len input_length input_tokens prompt_tokens context_tokens request_tokens"
_OUTPUT = "output_len output_length output_tokens completion_tokens generated_tokens"
_NAMES = (
    _TIME.split(),
    [*_INPUT.split(), "prompt_len", "num_prefill_tokens"],
    [*_OUTPUT.split(), "response_tokens", "num_decode_tokens"],
    ["hash_ids"],
)


class Columns(NamedTuple):
    """The file's own names for what a trace needs. All but the first may be missing."""

    time: str
    input_len: str | None
    output_len: str | None
    hash_ids: str | None


class Table(NamedTuple):
    """A file's rows. Each has its line's number, and a text for each of the columns."""

    columns: Columns
    decimal_mark: str
    rows: Iterator[tuple[int, list[str]]]


def plain(name: str) -> str:
    """A column's name as it is compared."""
    return re.sub(r"[\W_]", "", name.lower())


def read_table(file: Iterable[str], needs_inputs: bool) -> Table:
    """Raises a ValueError, now or from `rows`, that names the line at fault."""
    lines = itertools.dropwhile(lambda line: _is_preamble(line[1]), enumerate(file, 1))
    number, first = next(lines, (0, ""))
    if not first:
        raise ValueError("it is empty")
    if first.lstrip().startswith(("{", "[")):
        columns = _find(_object(number, first), needs_inputs)
        return Table(columns, ".", _json_rows(itertools.chain([(number, first)], lines), columns))
    delimiter = max(",;\t", key=first.count)
    texts = itertools.chain([first], (text for _, text in lines))
    rows = _csv_rows(csv.reader(texts, delimiter=delimiter, skipinitialspace=True), number - 1)
    _, header = next(rows)
    columns = _find(header, needs_inputs)
    return Table(columns, "," if delimiter == ";" else ".", _picked(rows, header, columns))


def _is_preamble(line: str) -> bool:
    return not line.strip(" ,;\t\r\n") or line.startswith(("sep=", "#"))


def _find(header: Iterable[str], needs_inputs: bool) -> Columns:
    names = list(header)
    found: list[Any] = []
    for known in _NAMES:
        matches = ([name for name in names if plain(name) == plain(own)] for own in known)
        first, *others = next(filter(None, matches), [None])
        if others:
            raise ValueError(f"it has the column {first!r} twice")
        found.append(first)
    for name, known in zip(found[: 1 + needs_inputs], _NAMES, strict=False):
        if name is None:
            raise ValueError(f"its columns {names!r:.200} include none of {', '.join(known)}")
    return Columns(*found)


def _object(number: int, line: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(line, type=dict)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"line {number} is not one JSON object: {error}") from None


def _json_rows(
    lines: Iterable[tuple[int, str]], columns: Columns
) -> Iterator[tuple[int, list[str]]]:
    for number, line in lines:
        if line.strip():
            row = _object(number, line)
            values = (row.get(name) if name else None for name in columns)
            yield number, ["" if value is None else str(value) for value in values]


def _csv_rows(reader: Any, skipped: int) -> Iterator[tuple[int, list[str]]]:  # noqa: ANN401
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield skipped + reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {skipped + reader.line_num} is not CSV: {error}") from None


def _picked(
    rows: Iterable[tuple[int, list[str]]], header: list[str], columns: Columns
) -> Iterator[tuple[int, list[str]]]:
    places = [header.index(name) if name else len(header) for name in columns]
    for number, cells in rows:
        if any(map(str.strip, cells[len(header) :])):
            raise ValueError(f"line {number} has more cells than the header")
        yield number, [cells[at].strip() if at < len(cells) else "" for at in places]
