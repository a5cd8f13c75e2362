import hashlib
import os
import shutil
import threading
import time
from unittest import mock

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from tests.services import free_port, redis_server
from vllm_qaic.kv_transfer import entries
from vllm_qaic.kv_transfer.exchange import Exchange
from vllm_qaic.kv_transfer.settings import KVTransferSettings
from vllm_qaic.kv_transfer.stores import SharedMemoryStore

KEY, OTHER = "ab" * 32, "cd" * 32
ARRAYS = {"past_key.0": np.arange(2**20, dtype=np.uint16).reshape(2, -1, 16)}


@pytest.fixture
def settings():
    common = KVTransferSettings(True, True, "127.0.0.1", free_port(), 2**23)
    yield lambda **changes: KVTransferSettings(**vars(common) | changes)
    shutil.rmtree(SharedMemoryStore(common).folder)


@pytest.mark.parametrize("kind", ["shm", "redis", "nixl", "lmcache"])
def test_an_entry_arrives_whole_and_expires(kind, settings, monkeypatch):
    monkeypatch.setenv("LMCACHE_MAX_LOCAL_CPU_SIZE", "0.05")
    with redis_server() as (url, _):
        choice = {"redis": dict(store=url), "nixl": dict(transport="nixl")}.get(
            kind, dict(store=kind)
        )
        producer = Exchange(settings(ttl_seconds=3, **choice))
        consumer = producer if kind == "lmcache" else Exchange(settings(**choice))
        late = consumer.fetch(KEY, until=time.monotonic() + 10)
        producer.store(KEY, ARRAYS)
        np.testing.assert_array_equal(late.result()["past_key.0"], ARRAYS["past_key.0"])
        assert consumer.fetch(OTHER, until=0).result() is None
        time.sleep(3)
        assert consumer.fetch(KEY, until=0).result() is None
        for exchange in {producer, consumer}:
            exchange.close()


def test_late_entries_hold_up_no_other(settings):
    exchange = Exchange(settings())
    exchange.store(KEY, ARRAYS)
    missing = [exchange.fetch(OTHER, until=time.monotonic() + 60) for _ in range(20)]
    assert exchange.fetch(KEY, until=time.monotonic() + 60).result(timeout=30)
    assert not any(fetch.done() for fetch in missing)
    exchange.store(OTHER, ARRAYS)
    assert all(fetch.result() for fetch in missing)
    exchange.close()


def test_damage_anywhere_is_noticed():
    entry = entries.encode(KEY, {"x": np.ones(4, np.float32)}, 60)
    for at in range(len(entry)):
        for damaged in (entry[:at], entry[:at] + bytes([entry[at] ^ 1]) + entry[at + 1 :]):
            with pytest.raises(ValueError, match="checksum"):
                entries.decode(KEY, damaged)
    with pytest.raises(ValueError, match="another key"):
        entries.decode(OTHER, entry)


PIECES = st.sampled_from([b"", b"BF16", b"F8_E4M3", b"-1", b"9" * 20, b"null"]) | st.binary(
    max_size=4
)


@hypothesis.settings(max_examples=20 * hypothesis.settings().max_examples)
@hypothesis.given(st.data())
def test_any_entry_with_a_right_checksum_decodes_or_is_refused(data):
    body = entries.encode(KEY, {"x": np.ones(4, np.float32)}, 60)[32:]
    for piece in data.draw(st.lists(PIECES, min_size=1, max_size=3)):
        at = data.draw(st.integers(0, len(body)))
        body = body[:at] + piece + body[at + data.draw(st.sampled_from([len(piece), 0, 999])) :]
    try:
        arrays = entries.decode(KEY, hashlib.sha256(body).digest() + body)
    except ValueError:
        return
    assert sum(array.nbytes for array in (arrays or {}).values()) < len(body)


def test_shared_memory_is_private_and_bounded(settings):
    store = SharedMemoryStore(settings(capacity=250))
    for key in "abc":
        store.put(key, bytes(100))
        time.sleep(0.01)
    assert sorted(os.listdir(store.folder)) == ["b", "c"]
    assert store.folder.stat().st_mode & 0o777 == 0o700


def test_a_burst_of_small_entries_waits_and_one_of_large_entries_is_cut_short(settings):
    exchange, go = Exchange(settings()), threading.Event()
    with mock.patch.object(exchange._store, "put", side_effect=lambda *_: go.wait()) as put:
        for arrays in [{"x": np.ones(4)}] * 200 + [ARRAYS] * 10:
            exchange.store(KEY, arrays)
        go.set()
        exchange.close()
    # Four large ones fill the buffer.
    assert put.call_count == 204


def test_a_write_that_has_waited_too_long_holds_up_nothing(settings):
    exchange = Exchange(settings(ttl_seconds=1))
    with mock.patch.object(exchange._store, "put", side_effect=lambda *_: time.sleep(2)) as put:
        for _ in range(5):
            exchange.store(KEY, {"x": np.ones(4)})
        exchange.close()
    assert put.call_count <= 1
