"""The prefix cache under vLLM's own block manager, against a cache that is easy to check.

The "KV" of a token here is a hash of the tokens up to it, so a slot is right exactly when it
holds the running hashes of its request.
"""

import dataclasses
import itertools
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from tests.devices import CONTEXT, SLOTS, tiny_spec
from tests.engines import ONE_PROCESS, engine
from vllm_qaic.backends.protocol import Result, Run
from vllm_qaic.graph.signature import KEY, Signature, Tensor, ring_name
from vllm_qaic.models.info import ModelSize, ModelWork
from vllm_qaic.runtime.batching.timeline import Timeline
from vllm_qaic.runtime.kv_cache.free_slots import FreeSlots
from vllm_qaic.runtime.kv_cache.slot_mapping import SlotMapper
from vllm_qaic.runtime.kv_cache.slots import SlotManager, host_pool
from vllm_qaic.runtime.sampling import Sampler
from vllm_qaic.worker.model_runner import ModelRunner
from vllm_qaic.worker.row_sampler import RowSampler
from vllm_qaic.worker.step import AsyncOutput

BLOCK, VOCAB = 4, 7
RING_CHUNK = 5
SIZE = ModelWork.dense(ModelSize(1, 1, 1, 1, 1, VOCAB, VOCAB, 0))


def running_hashes(tokens):
    return list(itertools.accumulate(tokens, lambda h, t: (h * 31 + t + 1) % 1000003, initial=0))[
        1:
    ]


class HashDevice:
    """Each next token depends on every entry of the slot."""

    def __init__(self, window=0, has_full=True):
        """A `window` adds the shortest ring that is allowed."""
        self.spec = tiny_spec(chunk=RING_CHUNK) if window else tiny_spec()
        self.windows = {"past_key.0": CONTEXT} if has_full else {}
        if window:
            self.windows[ring_name(KEY, 1, window)] = window
        self.state = {
            name: np.full((SLOTS, 1, min(CONTEXT, seen + RING_CHUNK - 1), 1), -1)
            for name, seen in self.windows.items()
        }
        self.signature = Signature.read(
            (), {n: Tensor(a.shape, a.dtype) for n, a in self.state.items()}
        )
        self.results = []
        self.computed = self.uploaded = 0

    def collect(self, runs):
        return [self.results.pop(0) for _ in range(runs)]

    def submit(self, work):
        for item in work:
            if isinstance(item, Run):
                logits = self.compute(item)
                self.results.append(Result(logits, np.zeros(len(logits))))
            else:
                item.apply(self.state)
                self.uploaded += item.upload

    def compute(self, run):
        chosen = []
        for ids, positions, (slot,) in zip(
            run.input_ids, run.position_ids, run.batch_index, strict=True
        ):
            live = positions[positions >= 0]
            self.computed += len(live)
            total = 0
            for name, window in self.windows.items():
                kv = self.state[name][slot, 0, :, 0]
                for token, at in zip(ids, live, strict=False):
                    before = kv[(at - 1) % len(kv)] if at else 0
                    kv[at % len(kv)] = (before * 31 + token + 1) % 1000003
                stop = positions.max() + 1
                total += kv[np.arange(max(0, stop - window), stop) % len(kv)].sum()
            if len(live) and run.wants_logits:
                chosen.append(total % VOCAB)
        return np.eye(VOCAB, dtype=np.float32)[chosen]


@pytest.fixture(scope="module", params=[("fcfs", False), ("priority", False), ("fcfs", True)])
def make_scheduler(request, tiny):
    """make_scheduler(blocks) is a new one, made as a real engine made its own."""
    policy, is_async = request.param
    settings = dict(block_size=BLOCK, scheduling_policy=policy, async_scheduling=is_async)
    with (
        mock.patch.object(
            Scheduler, "__init__", autospec=True, side_effect=Scheduler.__init__
        ) as init,
        engine(tiny("llama"), ONE_PROCESS, **settings),
    ):
        (own, *args), given = init.call_args

    def make(blocks):
        given["vllm_config"].cache_config.num_gpu_blocks = blocks
        cache = dataclasses.replace(given["kv_cache_config"], num_blocks=blocks)
        return type(own)(*args, **given | dict(kv_cache_config=cache))

    return make


@pytest.mark.parametrize("seed", range(12))
def test_random_traffic_always_finds_the_right_prefix(make_scheduler, seed):
    play_random_traffic(make_scheduler, seed, HashDevice())


@pytest.mark.parametrize("has_full", [True, False])
@pytest.mark.parametrize("window", [2, BLOCK, BLOCK + 1, 2 * BLOCK, 2 * BLOCK + 1, 3 * BLOCK + 2])
def test_random_traffic_always_finds_the_right_window(make_scheduler, window, has_full):
    play_random_traffic(make_scheduler, window + has_full, HashDevice(window, has_full))


def play_random_traffic(make_scheduler, seed, device):
    rng, blocks = random.Random(seed), (18, 30, 120)[seed % 3]
    scheduler = make_scheduler(blocks)
    config = scheduler.vllm_config
    pool = host_pool(device.signature, blocks * BLOCK)
    slots = SlotManager(SLOTS, CONTEXT, BLOCK, pool, device.signature)
    runner = ModelRunner(device, (), slots, [], RowSampler(Sampler(VOCAB, 0)), SIZE, Timeline())
    init_none_hash(sha256)
    texts = [rng.choices(range(VOCAB), k=rng.randint(1, 40)) for _ in range(7)]
    requests, scheduled, queue = [], 0, []

    for tick in range(10_000):
        if tick < 300 and rng.random() < 0.4:
            text = rng.choice(texts + [list(r.all_token_ids) for r in requests[-3:]])
            prompt = text[: rng.randint(1, 45)] + rng.choices(range(VOCAB), k=rng.choice([0, 1, 5]))
            request = Request(
                str(tick),
                prompt,
                SamplingParams(temperature=0, max_tokens=rng.randint(1, 12)),
                None,
                priority=rng.randrange(3),
                cache_salt=rng.choice([None, None, "salt"]),
                block_hasher=get_request_block_hasher(BLOCK, sha256),
            )
            requests.append(request)
            scheduler.add_request(request)
        if requests and rng.random() < 0.1:
            victim = rng.choice(requests[-6:])
            scheduler.finish_requests(victim.request_id, RequestStatus.FINISHED_ABORTED)
        if rng.random() < 0.01:
            scheduler.reset_prefix_cache(reset_running_requests=True)
        if tick >= 300 and not scheduler.has_requests():
            break
        step = scheduler.schedule()
        scheduled += step.total_num_scheduled_tokens
        empty = runner.execute(step)
        queue.append((step, AsyncOutput(lambda done=empty: done) if empty else runner.sample(None)))
        if len(queue) == config.max_concurrent_batches:
            step, later = queue.pop(0)
            scheduler.update_from_output(step, later.get_output())

    for request in requests:
        tokens, hashes = list(request.all_token_ids), running_hashes(request.all_token_ids)
        for at in range(request.num_prompt_tokens, len(tokens)):
            seen = (sum(hashes[:at][-window:]) for window in device.windows.values())
            assert tokens[at] == sum(seen) % VOCAB
    assert runner.occupancy() == {"requests": 0, "slots": 0}
    assert device.uploaded > 0
    if config.scheduler_config.policy == "fcfs":
        # Every hit that vLLM counted was real.
        assert device.computed == scheduled


def owner(tokens, blocks):
    return SimpleNamespace(blocks=blocks, salt=0, content=lambda start, stop: tokens[start:stop])


def test_a_free_slot_that_holds_the_prefix_is_reused_with_no_copy():
    slots, text = SlotManager(3, CONTEXT, BLOCK, {}), list(range(12))
    slots.take(owner([9], [9]), 0)
    first = slots.take(owner(text, [1, 2, 3]), 0).slot
    slots.record(first, 12)
    slots.release(0)
    slots.release(first)
    assert slots.take(owner([*text, 5], [1, 2, 3, 4]), 12) == (first, 12, [])


def test_a_hit_on_a_block_that_holds_other_tokens_is_computed_again():
    slots = SlotManager(2, CONTEXT, BLOCK, {})
    slots.record(slots.take(owner(list(range(8)), [1, 2]), 0).slot, 8)
    assert slots.take(owner([0, 1, 2, 3, 7, 7, 7, 7, 7], [1, 2, 3]), 8).held == 4


@pytest.mark.parametrize("has_block_table", [True, False])
def test_a_slot_mapping_outlasts_the_next_and_passes_int32(has_block_table, monkeypatch):
    if not has_block_table:
        monkeypatch.setattr("vllm_qaic.compat.import_if_present", lambda name: None)
    mapper = SlotMapper(2, context_len=5)
    mappings = [mapper.slot_mapping(blocks) for blocks in ([5, 2, 3], [2**30])]
    assert [m.tolist() for m in mappings] == [[10, 11, 4, 5, 6, 7], [2**31, 2**31 + 1]]


def test_admission_looks_at_no_slot_but_the_one_that_it_takes():
    class Blocks(list):
        reads = 0

        def __iter__(self):
            Blocks.reads += 1
            return super().__iter__()

    free, shared = FreeSlots(1024), object()
    held = [Blocks([shared, *(object() for _ in range(1 + n % 3))]) for n in range(1024)]
    for number in [free.take([])[0] for _ in held]:
        free.add(number, held[number])
    before = Blocks.reads
    assert free.take([*held[500][:2], object()]) == (500, 2)
    # Of those that have as much of the prefix, the one with least to lose.
    assert free.take([shared]) == (0, 1)
    assert Blocks.reads - before <= 4
