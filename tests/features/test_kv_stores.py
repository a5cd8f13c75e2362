import contextlib
import hashlib
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from tests.releases import needs_the_pinned_release
from tests.services import free_port, redis_server
from vllm_qaic.errors import ConfigError
from vllm_qaic.features.kv_transfer import entries
from vllm_qaic.features.kv_transfer.exchange import Exchange
from vllm_qaic.features.kv_transfer.settings import KVTransferSettings
from vllm_qaic.features.kv_transfer.stores import RedisStore, SharedMemoryStore

KEY, OTHER = "ab" * 32, "cd" * 32
ARRAYS = {"past_key.0": np.arange(2**20, dtype=np.uint16).reshape(2, -1, 16)}


@pytest.fixture
def settings():
    common = KVTransferSettings(True, True, "127.0.0.1", free_port(), 2**23)
    yield lambda **changes: KVTransferSettings(**vars(common) | changes)
    SharedMemoryStore(common).close()


@pytest.fixture
def lmcache(monkeypatch, tmp_path_factory):
    """lmcache(url) gives the stores that are opened from then on this remote_url."""
    needs_the_pinned_release("LMCache's dependencies conflict with those of later releases")
    from lmcache.inprocess.integration.vllm import utils

    # LMCache would set this for good, and every later server would then share its metrics.
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path_factory.mktemp("metrics")))

    def configure(url):
        monkeypatch.setenv("LMCACHE_MAX_LOCAL_CPU_SIZE", "0.05")
        if url:
            monkeypatch.setenv("LMCACHE_REMOTE_URL", url)
        monkeypatch.setattr(utils, "_config_instance", None)

    return configure


@pytest.mark.parametrize("kind", ["shm", "redis", "nixl", "lmcache", "lmcache over fs"])
def test_an_entry_arrives_whole_expires_and_can_be_put_again(kind, settings, request, tmp_path):
    if kind.startswith("lmcache"):
        request.getfixturevalue("lmcache")(kind.endswith("fs") and f"fs://host:0{tmp_path}")
    with redis_server() as (url, _):
        choice = {"redis": dict(store=url), "nixl": dict(transport="nixl")}.get(
            kind, dict(store=kind.split()[0])
        )
        producer = Exchange(settings(ttl_seconds=3, **choice))
        consumer = producer if kind == "lmcache" else Exchange(settings(**choice))
        late = consumer.fetch(KEY, until=time.monotonic() + 10)
        producer.store(KEY, ARRAYS)
        np.testing.assert_array_equal(late.result()["past_key.0"], ARRAYS["past_key.0"])
        assert consumer.fetch(OTHER, until=0).result() is None
        time.sleep(3)
        assert consumer.fetch(KEY, until=0).result() is None
        producer.store(KEY, {"x": np.ones(4)})
        assert consumer.fetch(KEY, until=time.monotonic() + 10).result()["x"].tolist() == [1] * 4
        for exchange in {producer, consumer}:
            exchange.close()


def test_an_lmcache_that_no_other_engine_can_reach_is_refused(settings, lmcache):
    lmcache(None)
    with pytest.raises(ConfigError, match="LMCACHE_REMOTE_URL"):
        Exchange(settings(store="lmcache", consumes=False))


def test_a_write_to_redis_may_take_longer_than_a_request_waits(settings):
    with redis_server() as (url, process):
        store = RedisStore(settings(store=url, wait_seconds=0.1))
        process.send_signal(signal.SIGSTOP)
        threading.Timer(1, process.send_signal, [signal.SIGCONT]).start()
        store.put(KEY, b"entry")
        assert RedisStore(settings(store=url, wait_seconds=60)).get(KEY) == b"entry"


def test_a_wrong_password_stops_the_start_and_a_store_that_is_down_does_not(settings):
    with redis_server() as (url, _), pytest.raises(ConfigError, match="password") as refusal:
        RedisStore(settings(store=url.replace("//", "//me:s3cret@"), wait_seconds=60))
    assert "s3cret" not in str(refusal.value)
    RedisStore(settings(store=url)).close()


def test_the_last_engine_removes_the_folder_though_another_was_killed(settings):
    first, second = SharedMemoryStore(settings()), SharedMemoryStore(settings())
    with another_engine(settings()) as killed:
        killed.kill()
    first.put(KEY, b"entry")
    first.close()
    assert second.get(KEY) == b"entry"
    second.close()
    assert not second.folder.exists()


def test_a_script_that_never_closes_its_store_removes_it_at_exit(settings):
    with another_engine(settings()):
        (store := SharedMemoryStore(settings())).put(KEY, b"entry")
        store.close()
        assert store.folder.exists()
    assert not store.folder.exists()


@contextlib.contextmanager
def another_engine(settings):
    """A process that holds the store until the block ends."""
    script = f"""
import sys, types
from vllm_qaic.features.kv_transfer.stores import SharedMemoryStore
SharedMemoryStore(types.SimpleNamespace(**{vars(settings)}))
print("joined", flush=True)
sys.stdin.read()
"""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert b"joined\n" in process.stdout
        yield process


def test_an_idle_engine_removes_expired_entries(settings):
    with contextlib.closing(SharedMemoryStore(settings(ttl_seconds=0.1))) as store:
        store.put(KEY, b"entry")
        deadline = time.monotonic() + 60
        while store.get(KEY):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_promised_entry_that_never_comes_is_reported(settings, logged):
    with contextlib.closing(Exchange(settings())) as exchange:
        assert exchange.fetch(KEY, until=0).result() is None and not logged()
        assert exchange.fetch(KEY, until=time.monotonic()).result() is None
    assert "give the producer the same" in logged()[0]


def test_closing_ends_the_wait_for_an_entry(settings):
    exchange = Exchange(settings())
    with mock.patch.object(exchange._store, "get", return_value=None) as get:
        fetch = exchange.fetch(KEY, until=time.monotonic() + 10**6)
        while not get.called:
            time.sleep(0.01)
        exchange.close()
    assert fetch.result() is None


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
    store.close()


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
