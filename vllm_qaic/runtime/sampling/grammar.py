"""Structured output: forbid the tokens that a grammar rules out."""

from vllm_qaic.runtime.sampling.kernel import MASKED, Floats, Ints, kernel


@kernel
def apply_bitmask(row: Floats, allowed: Ints) -> None:
    """Mask the logits that a grammar forbids. Bit i of the packed words allows token i."""
    for word in range((len(row) + 31) // 32):
        bits = allowed[word] if word < len(allowed) else 0
        if bits != -1:
            for token in range(32 * word, min(32 * word + 32, len(row))):
                row[token] = row[token] if (bits >> (token & 31)) & 1 else MASKED
