"""Read a log of requests from a file."""

import io
import json
import re
import zlib
from array import array
from pathlib import Path

import numpy as np

from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.sizing.trace import cells
from vllm_qaic.tools.sizing.trace.log import Log
from vllm_qaic.tools.sizing.trace.rows import Columns, Table, plain, read_table

MAX_ROWS = 10_000_000
_MOONCAKE = ("timestamp", "inputlength")
# A Unix time above this, in the year 5138, must be in a finer unit than seconds.
_LATEST = 1e11
_IDS = re.compile(r"[^\s\[\],;']+")


def read_log(file: Path, input_len: int | None = None) -> Log:
    """Raises a ConfigError that names the file, and the line if one is at fault.

    With `input_len`, the file needs no column for it.
    """
    try:
        with file.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            text = io.TextIOWrapper(raw, encoding, "replace", newline="")
            return _read(read_table(text, needs_inputs=not input_len), input_len or 0)
    except OSError as error:
        raise ConfigError(f"--trace cannot read {file}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"--trace cannot use {file}: {error}.") from None


def _read(table: Table, input_len: int) -> Log:
    columns, mark, rows = table
    month_first, day_first = (array("d") for _ in range(2))
    inputs, outputs, ids = (array("i") for _ in range(3))
    ends = array("q", [0])
    has_dates = False
    for line, texts in rows:
        if len(inputs) == MAX_ROWS:
            raise ValueError(f"it has over {MAX_ROWS:,} rows, the limit. Keep its busiest part")
        has_dates = has_dates if inputs else ":" in texts[0]
        at = 0
        try:
            times = cells.moment(texts[0]) if has_dates else (cells.number(texts[0], mark),) * 2
            at = 1
            inputs.append(cells.tokens(texts[1], mark) if columns.input_len else input_len)
            if not inputs[-1]:
                raise ValueError("must be at least 1")
            at = 2
            # A request that got no answer has still been through the model.
            outputs.append(cells.tokens(texts[2], mark) or 1 if columns.output_len else 1)
        except ValueError as error:
            fault = f"{texts[at]!r:.40} {error}" if texts[at] else "is missing"
            raise ValueError(f"in line {line}, {columns[at]} {fault}") from None
        month_first.append(times[0])
        day_first.append(times[1])
        if texts[3]:
            # Ids may be of any size, and only their equality counts.
            ids.extend(zlib.crc32(own.encode()) >> 1 for own in _IDS.findall(texts[3]))
        ends.append(len(ids))
    if len(inputs) < 2:
        raise ValueError("it has fewer than two requests")
    seconds = _one_reading(np.asarray(month_first), np.asarray(day_first))
    seconds = (seconds - seconds.min()) * (1 if has_dates else _unit(columns, seconds))
    if not seconds.any():
        raise ValueError("all its requests have the same time")
    order = np.argsort(seconds, kind="stable")
    bounds = np.asarray(ends)
    lengths = np.asarray(inputs)[order], np.asarray(outputs)[order]
    prefixes = np.asarray(ids), bounds[:-1][order], bounds[1:][order]
    return Log(seconds[order], *lengths, *prefixes, has_outputs=bool(columns.output_len))


def _one_reading(month_first: np.ndarray, day_first: np.ndarray) -> np.ndarray:
    """The times, if it is clear or does not matter whether a date's day comes first."""
    valid = [times for times in (month_first, day_first) if not np.isnan(times).any()]
    if not valid or np.ptp(valid[0] - valid[-1]) > 1:
        raise ValueError("its dates do not show which is the day. Save them as yyyy-mm-dd")
    return valid[0]


def _unit(columns: Columns, times: np.ndarray) -> float:
    """The seconds that 1 stands for in a column of numbers."""
    name = plain(columns.time)
    if name.endswith("ms"):
        return 1e-3
    if (latest := np.abs(times).max()) > _LATEST:
        return float(1000 ** -np.ceil(np.log(latest / _LATEST) / np.log(1000)))
    if (name, plain(columns.input_len or "")) != _MOONCAKE:
        return 1
    if (times % 1).any():
        raise ValueError(
            "it has Mooncake's columns, whose times are whole milliseconds, and fractions in them. "
            f"Rename {columns.time} to time_s or time_ms"
        )
    return 1e-3
