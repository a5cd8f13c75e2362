"""Probes of the retained state: what runs read and write, and slices of it."""

from contextlib import closing

import numpy as np

from vllm_qaic.backends.card import CardBackend
from vllm_qaic.backends.card.device import CardDevice
from vllm_qaic.backends.protocol import Device, Transfer
from vllm_qaic.graph.shape import Shape
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row
from vllm_qaic.tools.conformance.self_test.bench import (
    CHUNK,
    CONTEXT,
    PLAIN,
    SLOTS,
    Bench,
    Mismatch,
    Program,
    Skipped,
    compare,
    decode,
    feed,
    plain_with,
)

# For the same sums done twice on one device.
_REPEAT_TOLERANCE = 2e-3


def fresh_state(bench: Bench) -> str:
    """Check that whatever the KV cache holds just after loading does not affect the logits."""
    return _short_prompts(bench)


def retained(bench: Bench, program: Program = PLAIN) -> str:
    """Check that a token in a run of its own gives what it gave in one run with its prompt."""
    device = bench.device(program)
    tokens = bench.text(CHUNK)
    together = feed(device, [(0, 0, tokens)])
    return compare(decode(device, 1, tokens, CHUNK - 1)[1:], together, bench.tolerance)


def skipped_reads(bench: Bench) -> str:
    """Check that short sequences ignore the KV that longer ones left in their slots."""
    _fill(bench, bench.device())
    return _short_prompts(bench)


def padded_writes(bench: Bench) -> str:
    """Check that padding writes nothing, by running each sequence's first tokens again."""
    device = bench.device()
    texts = _fill(bench, device)
    before = _last_logits(device, texts)
    feed(device, [(slot, 0, text[:3]) for slot, text in enumerate(texts)])
    return compare(_last_logits(device, texts), before, _REPEAT_TOLERANCE)


def idle_rows(bench: Bench) -> str:
    """Check that the idle rows of a decode batch leave the slots that they name unchanged."""
    device = bench.device()
    texts = _fill(bench, device)
    before = _last_logits(device, texts)
    # The idle rows of these decode runs name the other slots.
    decode(device, 0, bench.text(4), 1)
    return compare(_last_logits(device, texts)[1:], before[1:], _REPEAT_TOLERANCE)


def queued_runs(bench: Bench) -> str:
    """Check that runs which are queued together, and each need the last, finish in order."""
    tokens = bench.text(CONTEXT)
    runs = []
    ends = []
    # A long run and then short ones, which would overtake it if they could.
    for start, end in ((0, CHUNK), *((at, at + 1) for at in range(CHUNK, CONTEXT))):
        runs += pack_rows([Row(1, start, tokens[start:end], True)], PLAIN.spec)[0]
        ends.append(end - 1)
    actual = np.concatenate(bench.device().run(runs))
    return compare(actual, bench.expected(tokens)[ends], bench.tolerance)


def slices(bench: Bench, program: Program = PLAIN) -> str:
    """Check that a slot's KV can be copied through the host to another slot, in two slices."""
    device = sliced_device(bench, program)
    source = 1
    target = 3
    texts = _fill(bench, device)
    before = _last_logits(device, texts)
    for start, length in ((0, CHUNK), (CHUNK, CONTEXT - CHUNK)):
        arrays = _download(device, source, start, length)
        device.run([Transfer(target, start, arrays, upload=True)])
    texts[target] = texts[source]
    before[target] = before[source]
    return compare(_last_logits(device, texts), before, bench.tolerance)


def mxint8_slices(bench: Bench) -> str:
    """Check the same copy as `slices`, with an MXINT8 KV cache."""
    return slices(bench, plain_with(mxint8_kv=True))


def slices_between_shapes(bench: Bench) -> str:
    """Check that KV from one program serves another with a different context and shapes."""
    other = plain_with(ctx_len=2 * CONTEXT, slots=2, shapes=(Shape(1, 2 * CHUNK), Shape(2, 1)))
    return transfer_between(bench, other, PLAIN)


def transfer_between(bench: Bench, source: Program, target: Program) -> str:
    """Prefill in one program, copy the KV to another and decode there, as a KV connector does."""
    tokens = bench.text(CHUNK + 1)
    device = sliced_device(bench, source)
    feed(device, [(0, 0, tokens[:CHUNK])])
    arrays = _download(device, 0, 0, CHUNK)
    device = sliced_device(bench, target)
    device.run([Transfer(1, 0, arrays, upload=True)])
    actual = feed(device, [(1, CHUNK, tokens[CHUNK:])])
    return compare(actual, bench.expected(tokens)[CHUNK:], bench.tolerance)


def check_at_load(bench: Bench) -> str:
    """Run the check of retained state that an engine makes when it loads a program."""
    if not isinstance(bench.backend, CardBackend):
        raise Skipped("only the card back end checks a program that it loads")
    with closing(bench.backend_for(PLAIN).load(bench.build(), PLAIN.spec)) as device:
        assert isinstance(device, CardDevice)
        if not bench.backend.info().can_transfer:
            return "state is retained, and slices need SDK 1.22 or newer"
        if device.transfer_fault:
            raise Mismatch(f"it would go without slices: {device.transfer_fault}")
        where = "anywhere" if device.takes_offsets else "only at position 0"
        return f"state is retained, and slices may start {where}"


def sliced_device(bench: Bench, program: Program) -> Device:
    """Load a program whose state can be copied in slices, or else skip or fail the probe."""
    if not bench.backend.info().can_transfer:
        raise Skipped("slices need SDK 1.22 or newer")
    device = bench.device(program)
    if device.transfer_fault:
        raise Mismatch(f"it takes no slices: {device.transfer_fault}")
    return device


def _download(device: Device, slot: int, start: int, length: int) -> dict[str, np.ndarray]:
    states = device.signature.states
    arrays = {name: np.zeros(*state.slice_of(length)) for name, state in states.items()}
    device.run([Transfer(slot, start, arrays, upload=False)])
    return arrays


def _short_prompts(bench: Bench) -> str:
    """Prefill unequal prompts and decode them together, so that each row has reads to skip."""
    device = bench.device()
    texts = [bench.text(2 + 3 * slot) for slot in range(SLOTS)]
    prefilled = feed(device, [(slot, 0, text[:-1]) for slot, text in enumerate(texts)])
    actual = np.stack([prefilled, _last_logits(device, texts)], axis=1)
    return compare(actual, np.stack([bench.expected(t)[-2:] for t in texts]), bench.tolerance)


def _fill(bench: Bench, device: Device) -> list[list[int]]:
    """Fill every slot with a random text, in whole chunks so that there is no padding."""
    texts = [bench.text(CONTEXT) for _ in range(SLOTS)]
    feed(device, [(slot, 0, text) for slot, text in enumerate(texts)])
    return texts


def _last_logits(device: Device, texts: list[list[int]]) -> np.ndarray:
    """One decode run with no idle row, which reads all that the slots hold."""
    return feed(device, [(slot, len(text) - 1, text[-1:]) for slot, text in enumerate(texts)])
