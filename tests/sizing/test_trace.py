"""Logs of requests, as programs and spreadsheets save them."""

import json

import numpy as np
import pytest

from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.sizing.trace import reader
from vllm_qaic.tools.sizing.trace.reader import read_log

CLEAN = "time,input_len,output_len\n0,100,7\n1.5,2048,8\n62.25,30,9\n"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n{},100,7\n{},2048,8\n{},30,9\n"
TIMES = ("23:59:00.0000000", "23:59:01.5000000", "00:00:02.2500000")
ROWS = [(0, 100, 7), (1500, 2048, 8), (62250, 30, 9)]
MOONCAKE = ("timestamp", "input_length", "output_length")


def dated(first, second, times=TIMES):
    return AZURE.format(*map("{} {}".format, (first, first, second), times))


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(tmp_path / "log")

    return read


SAME = {
    "clean": CLEAN,
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("2048", "2.048"),
    "quoted": CLEAN.replace("2048", '"2,048"').replace("time", '"Time"').replace(",7", ",7.0"),
    "empty cells": ",,,\n" + CLEAN.replace("\n", ",\n") + ",,,\n\n",
    "spaces": CLEAN.replace(",", " , ").replace("_", " "),
    "another column": b"who,input_len,time,output_len\n\xe9,30,72.25,9\n,100,10,7\nb,2048,11.5,8",
    "Azure": dated("2023-11-16", "2023-11-17"),
    "Azure with a zone": dated("2024-05-10", "2024-05-11", [f"{time}+00:00" for time in TIMES]),
    "month first": dated(
        "11/16/2023", "11/17/2023", ("11:59:00 PM", "11:59:01.5 PM", "12:00:02.25 AM")
    ),
    "day first": dated("16.11.2023", "17.11.2023"),
    "Mooncake": "\n".join(json.dumps(dict(zip(MOONCAKE, row, strict=True))) for row in ROWS),
    "Mooncake as CSV": "\n".join(",".join(map(str, row)) for row in (MOONCAKE, *ROWS)),
    "Unix milliseconds": "timestamp,prompt_tokens,completion_tokens\n"
    + "".join(f"{1_700_000_000_000 + time},{one},{two}\n" for time, one, two in ROWS),
}


@pytest.mark.parametrize("form", SAME)
def test_each_form_gives_the_same_requests(read, form):
    log = read(SAME[form])
    assert log.times == pytest.approx([0, 1.5, 62.25], abs=1e-5)
    assert (log.inputs.tolist(), log.outputs.tolist()) == ([100, 2048, 30], [7, 8, 9])


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("", "empty"),
        (CLEAN.replace("input_len", "size"), "none of input_len"),
        (CLEAN.replace("output_len", "Input Len"), "twice"),
        ("\n" + CLEAN.replace("2048", "many"), "line 4, input_len 'many' is not a number"),
        (CLEAN.replace("2048", "-4"), "line 3, input_len '-4'"),
        (CLEAN.replace("2048", "0"), "line 3, input_len '0' must be at least 1"),
        (CLEAN.replace(",8", ""), "line 3, output_len is missing"),
        (CLEAN.replace("1.5", "nan"), "line 3, time 'nan'"),
        (CLEAN.replace("1.5", "1,5"), "line 3 has more cells"),
        (CLEAN.replace("1.5", '"1,500"'), "thousands separator"),
        (CLEAN.replace("2048", "2.000"), "thousands separator or decimals"),
        (CLEAN.replace("1.5", "1.70001E+12"), "rounded by a spreadsheet"),
        (AZURE.format("59:00.0", "59:01.5", "00:02.3"), "a spreadsheet drops"),
        (dated("11/16/2023", "11/17/2023", ("23:59", "23:59", "0:00")), "a spreadsheet drops"),
        (dated("1/2/2023", "2/2/2023"), "which is the day"),
        (SAME["Mooncake"].replace("1500", "1.5"), "time_s or time_ms"),
        (SAME["Mooncake"] + "\n{", "line 4 is not one JSON object"),
        ("time,input_len\n1,5\n1,6", "the same time"),
    ],
)
def test_a_fault_is_named(read, content, named):
    with pytest.raises(ConfigError, match=named):
        read(content)


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr(reader, "MAX_ROWS", 2)
    with pytest.raises(ConfigError, match="the limit"):
        read(CLEAN)


def test_a_short_log_is_replayed_whole_and_can_be_sped_up(read):
    rows = [dict(time=t, input_len=600, hash_ids=ids) for t, ids in ((4, [7, 9]), (0, [7, 8]))]
    first, second = read("\n".join(map(json.dumps, rows))).traffic(rate=0.5).sample(100)
    assert (first.time, second.time) == (0, 2)
    assert first.prefix[0] == second.prefix[0] and first.prefix[1] != second.prefix[1]


def test_a_sample_keeps_the_rate_and_the_queue_of_a_long_peak(read):
    # One request a second, and then ten. A replica of two serves four a second.
    times = np.r_[np.arange(4000), 4000 + np.arange(4000) / 10]
    traffic = read("time,input_len\n" + "".join(f"{t},5\n" for t in times)).traffic(None)
    sample = traffic.sample(800, replicas=2)
    assert len(sample) / sample[-1].time == pytest.approx(8000 / 4400 / 2, rel=0.1)
    assert traffic.peak_rate(90) == pytest.approx(10, rel=0.01)
    backlog = traffic.backlog(800, 2, prefill=0.25, decode=0)
    assert backlog[:400].max() == 0 and 85 < backlog[-1] < 100
