"""Each probe says what it found, or raises."""

import dataclasses

import numpy as np

from vllm_qaic.backends.protocol import Device, ProgramSpec, Transfer
from vllm_qaic.cli.self_test.bench import (
    CHUNK,
    CONTEXT,
    PLAIN,
    SLOTS,
    Bench,
    Mismatch,
    Skipped,
    compare,
    decode,
    feed,
)
from vllm_qaic.worker.batching import Row, plan_runs

_MXINT8 = dataclasses.replace(PLAIN, mxint8_kv=True)
_MXFP6 = dataclasses.replace(PLAIN, mxfp6=True)
_MXINT8_TOLERANCE = 0.3
# For the same sums done twice on one device.
_REPEAT_TOLERANCE = 2e-3


def compiles(bench: Bench) -> str:
    bench.build()
    if bench.backend.name != "card":
        return f"for the {bench.backend.name} back end, so these results say nothing of a card"
    return f"for the card back end ({bench.backend.summary})"


def loads(bench: Bench) -> str:
    bench.device().check_health()
    return f"its arithmetic is {bench.backend.arithmetic}"


def fresh_state(bench: Bench) -> str:
    return _short_prompts(bench)


def logits(bench: Bench) -> str:
    return _whole_context(bench, PLAIN, bench.tolerance)


def skipped_reads(bench: Bench) -> str:
    """Short sequences, in slots that are full of what longer ones left."""
    _fill(bench, bench.device())
    return _short_prompts(bench)


def padded_writes(bench: Bench) -> str:
    """Writing a sequence's first tokens again, with padding after them, must change nothing."""
    device = bench.device()
    texts = _fill(bench, device)
    before = _last_logits(device, texts)
    feed(device, [(slot, 0, text[:3]) for slot, text in enumerate(texts)])
    return compare(_last_logits(device, texts), before, _REPEAT_TOLERANCE)


def idle_rows(bench: Bench) -> str:
    device = bench.device()
    texts = _fill(bench, device)
    before = _last_logits(device, texts)
    # The idle rows of these decode runs name the other slots.
    decode(device, 0, bench.text(4), 1)
    return compare(_last_logits(device, texts)[1:], before[1:], _REPEAT_TOLERANCE)


def queued_runs(bench: Bench) -> str:
    """Every run needs the one before it, and all are handed over at once."""
    tokens, runs, ends = bench.text(CONTEXT), [], []
    # A long run and then short ones, which would overtake it if they could.
    for start, end in ((0, CHUNK), *((at, at + 1) for at in range(CHUNK, CONTEXT))):
        runs += plan_runs([Row(1, start, tokens[start:end], True)], PLAIN)[0]
        ends.append(end - 1)
    actual = np.concatenate(bench.device().run(runs))
    return compare(actual, bench.expected(tokens)[ends], bench.tolerance)


def slices(bench: Bench, spec: ProgramSpec = PLAIN) -> str:
    if not bench.backend.can_transfer:
        raise Skipped("slices need SDK 1.22 or newer")
    device, source, target = bench.device(spec), 1, 3
    texts = _fill(bench, device)
    before = _last_logits(device, texts)
    for start, length in ((0, CHUNK), (CHUNK, CONTEXT - CHUNK)):
        arrays = {
            name: np.zeros((shape[1], length, shape[3]), dtype)
            for name, (shape, dtype) in device.retained.items()
        }
        device.run([Transfer(source, start, arrays, upload=False)])
        device.run([Transfer(target, start, arrays, upload=True)])
    texts[target], before[target] = texts[source], before[source]
    return compare(_last_logits(device, texts), before, bench.tolerance)


def mxint8_logits(bench: Bench) -> str:
    return _whole_context(bench, _MXINT8, _MXINT8_TOLERANCE)


def mxint8_slices(bench: Bench) -> str:
    return slices(bench, _MXINT8)


def mxfp6_rounding(bench: Bench) -> str:
    """Another block axis, or weights left unrounded, would be as far from ours as from float32."""
    tokens = bench.text(CONTEXT)
    actual = decode(bench.device(_MXFP6), 0, tokens, CHUNK)
    to_rounded, to_exact = (
        float(np.abs(actual - bench.expected(tokens, mxfp6)[CHUNK - 1 :]).mean())
        for mxfp6 in (True, False)
    )
    finding = f"logits are {to_rounded:.2g} from our rounding, and {to_exact:.2g} from none"
    if not to_rounded < to_exact / 2:
        raise Mismatch(finding)
    return finding


def _whole_context(bench: Bench, spec: ProgramSpec, tolerance: float) -> str:
    tokens, prompt = bench.text(CONTEXT), 2 * CHUNK + 5
    actual = decode(bench.device(spec), 2, tokens, prompt)
    return compare(actual, bench.expected(tokens)[prompt - 1 :], tolerance)


def _short_prompts(bench: Bench) -> str:
    """Of unequal lengths, and then decoded together, so that each row has reads to skip."""
    device, texts = bench.device(), [bench.text(2 + 3 * slot) for slot in range(SLOTS)]
    prefilled = feed(device, [(slot, 0, text[:-1]) for slot, text in enumerate(texts)])
    actual = np.stack([prefilled, _last_logits(device, texts)], axis=1)
    return compare(actual, np.stack([bench.expected(t)[-2:] for t in texts]), bench.tolerance)


def _fill(bench: Bench, device: Device) -> list[list[int]]:
    """Whole chunks, so that this itself has no padding."""
    texts = [bench.text(CONTEXT) for _ in range(SLOTS)]
    feed(device, [(slot, 0, text) for slot, text in enumerate(texts)])
    return texts


def _last_logits(device: Device, texts: list[list[int]]) -> np.ndarray:
    """One decode run with no idle row, which reads all that the slots hold."""
    return feed(device, [(slot, len(text) - 1, text[-1:]) for slot, text in enumerate(texts)])
