"""Probes that compare a program's logits with transformers', for each format and kind of layer."""

import numpy as np

from vllm_qaic.graph.microscaling import round_mxfp6
from vllm_qaic.tools.conformance.self_test.bench import (
    CHUNK,
    CONTEXT,
    PLAIN,
    Bench,
    Mismatch,
    Program,
    compare,
    decode,
    plain_with,
    whole_context,
)

_MXINT8_TOLERANCE = 0.3
_RULES = {
    "card": "the rule that cards have shown, which the simulator follows",
    "ocp": "OCP's rule, which is finer than the simulator's",
}


def compiles(bench: Bench) -> str:
    """Check that a tiny Llama compiles."""
    bench.build()
    if bench.backend.name != "card":
        return f"for the {bench.backend.name} back end, so these results say nothing of a card"
    return f"for the card back end ({bench.backend.summary})"


def loads(bench: Bench) -> str:
    """Check that its program loads, and that the device is healthy."""
    bench.device().check_health()
    return f"its arithmetic is {bench.backend.arithmetic}"


def logits(bench: Bench) -> str:
    """Compare the logits of a prefill and of each decode step with transformers'."""
    return compare(*whole_context(bench, PLAIN), bench.tolerance)


def mxint8_logits(bench: Bench) -> str:
    """Compare the logits with an MXINT8 KV cache, within a wider tolerance."""
    return compare(*whole_context(bench, plain_with(mxint8_kv=True)), _MXINT8_TOLERANCE)


def mxfp6_rounding(bench: Bench) -> str:
    """Find which known rule the device rounds its MXFP6 weights by.

    With another block axis, or no rounding, the logits would be no nearer either rule's than
    float32's.
    """
    tokens = bench.text(CONTEXT)
    actual = decode(bench.device(plain_with(mxfp6=True)), 0, tokens, CHUNK)

    def distance(rule: str | None) -> float:
        expected = bench.expected(
            tokens, change=lambda _, weight: round_mxfp6(weight, rule) if rule else weight
        )
        return float(np.abs(actual - expected[CHUNK - 1 :]).mean())

    distances = {rule: distance(rule) for rule in _RULES}
    nearest = min(distances, key=distances.__getitem__)
    to_exact = distance(None)
    finding = (
        f"logits are {distances['card']:.2g} from the card's rule, "
        f"{distances['ocp']:.2g} from OCP's and {to_exact:.2g} from no rounding"
    )
    if not distances[nearest] < to_exact / 2:
        raise Mismatch(f"it rounds by neither rule: {finding}")
    return f"it rounds by {_RULES[nearest]}: {finding}"


def hybrid(bench: Bench) -> str:
    """Compare the logits of a model that has recurrent layers."""
    return compare(*whole_context(bench, Program(family="qwen3_5_text")), bench.tolerance)


def experts(bench: Bench) -> str:
    """Compare the logits of a mixture of experts.

    In fp16 a near tie can send a token to another expert, so the worst quarter are left out.
    """
    actual, expected = whole_context(bench, Program(family="mixtral"))
    if np.isnan(actual).any():
        raise Mismatch("some logits are not numbers")
    typical = np.abs(actual - expected).max(axis=1).argsort()[: len(actual) * 3 // 4]
    return compare(actual[typical], expected[typical], bench.tolerance)
