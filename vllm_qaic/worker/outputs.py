"""A step's results, in the form that vLLM's scheduler reads."""

from collections.abc import Sequence

import numpy as np
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from vllm_qaic.compat import runner_output
from vllm_qaic.sampling import SampleResult, TokenLogprobs


def step_output(
    request_ids: list[str],
    sampled_rows: Sequence[int],
    result: SampleResult,
    prompt_logprobs: dict[str, LogprobsTensors],
) -> ModelRunnerOutput:
    """`sampled_rows` gives the index in `request_ids` of each entry of `result`."""
    token_ids: list[list[int]] = [[] for _ in request_ids]
    scored: dict[int, TokenLogprobs] = {}
    for row, token_id, logprobs in zip(sampled_rows, *result, strict=True):
        token_ids[row].append(token_id)
        if logprobs is not None:
            scored[row] = logprobs
    return runner_output(
        request_ids,
        sampled_token_ids=token_ids,
        logprobs=_table(scored, len(request_ids)) if scored else None,
        prompt_logprobs_dict=prompt_logprobs,
    )


def _table(scored: dict[int, TokenLogprobs], rows: int) -> LogprobsLists:
    """vLLM wants one width for all rows, and reads of each only what its request asked for."""
    width = max(len(entry.token_ids) for entry in scored.values())
    token_ids = np.zeros((rows, width), np.int32)
    logprobs = np.full((rows, width), -np.inf, np.float32)
    ranks = np.zeros(rows, np.int32)
    for row, entry in scored.items():
        token_ids[row, : len(entry.token_ids)] = entry.token_ids
        logprobs[row, : len(entry.logprobs)] = entry.logprobs
        ranks[row] = entry.rank
    return LogprobsLists(token_ids, logprobs, ranks)
