"""Verify one request's draft tokens (Leviathan et al., 2023, arXiv:2211.17192).

Arrays have one row for each draft. A negative draft is padding, and is always rejected. With no
`draft_probs`, the proposer is taken to be certain of each token. The caller supplies the random
numbers, so that it owns the seeds.

`synthetic_rates` is for benchmarks: draft i is then accepted with chance `synthetic_rates[i]`,
whatever the model thinks of it.
"""

from collections.abc import Callable

import numpy as np


def accept_drafts(count: int, judge: Callable[[int], tuple[int, bool]]) -> list[int]:
    """The tokens of one run: drafts up to the first that is rejected, and then the model's own.

    `judge(i)` gives the token after i accepted drafts, and whether that accepts the next one. It is
    called in order, and never past a rejection.
    """
    tokens = []
    for index in range(count + 1):
        token, accepted = judge(index)
        tokens.append(token)
        if not accepted:
            break
    return tokens


def verify_greedy(
    drafts: np.ndarray,
    target_argmax: np.ndarray,
    bonus: int,
    uniform: np.ndarray | None = None,
    synthetic_rates: np.ndarray | None = None,
) -> list[int]:
    """The drafts that match the model's own choices, and then one token of the model's."""
    if synthetic_rates is None:
        accepted = drafts == target_argmax
    elif uniform is None:
        raise ValueError("synthetic_rates needs one uniform number for each draft")
    else:
        accepted = uniform < synthetic_rates[: len(drafts)]
    return _emit(drafts, accepted, target_argmax, bonus)


def verify_random(
    drafts: np.ndarray,
    target_probs: np.ndarray,
    draft_probs: np.ndarray | None,
    recovered: np.ndarray,
    bonus: int,
    uniform: np.ndarray,
    synthetic_rates: np.ndarray | None = None,
) -> list[int]:
    """The accepted drafts and one more token, all distributed as the model's own.

    The probabilities are [drafts, vocabulary]. `recovered` comes from `recover_tokens`.
    """
    if synthetic_rates is None:
        chosen = np.arange(len(drafts)), drafts
        proposed = 1.0 if draft_probs is None else draft_probs[chosen]
        accepted = (proposed > 0) & (uniform * proposed < target_probs[chosen])
    else:
        accepted = uniform < synthetic_rates[: len(drafts)]
    return _emit(drafts, accepted, recovered, bonus)


def recover_tokens(
    drafts: np.ndarray,
    target_probs: np.ndarray,
    draft_probs: np.ndarray | None,
    inverse_noise: np.ndarray,
) -> np.ndarray:
    """For each draft, the token to give if it is rejected: a draw from max(target - draft, 0).

    `inverse_noise` is 1 / Exp(1) for each token of the vocabulary. One row serves every draft, as
    only the first rejection is used. Float64 noise (`use_fp64_gumbel`) gives a float64 draw.
    """
    real = np.flatnonzero(drafts >= 0)
    residual = target_probs.copy()
    if draft_probs is None:
        residual[real, drafts[real]] = 0
    else:
        residual[real] -= draft_probs[real]
    # A synthetic rate or rounding can reject a draft that leaves nothing over.
    empty = residual.max(axis=1) <= 0
    residual[empty] = target_probs[empty]
    scores = np.zeros(residual.shape, np.result_type(residual, inverse_noise))
    # Infinite noise must not lift an impossible token.
    np.multiply(residual, inverse_noise, out=scores, where=residual > 0)
    return scores.argmax(axis=1)


def _emit(drafts: np.ndarray, accepted: np.ndarray, instead: np.ndarray, bonus: int) -> list[int]:
    accepted = accepted & (drafts >= 0)
    verdicts = zip(np.where(accepted, drafts, instead).tolist(), accepted.tolist(), strict=True)
    return accept_drafts(len(drafts), [*verdicts, (int(bonus), False)].__getitem__)
