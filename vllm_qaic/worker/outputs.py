"""A step's results, in the form that vLLM's scheduler reads."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

from vllm_qaic.compat import report_drafts, runner_output
from vllm_qaic.runtime.batching.row import RequestRow
from vllm_qaic.runtime.sampling.overflow import OVERFLOW
from vllm_qaic.runtime.stats import pack
from vllm_qaic.runtime.workload import Workload


def step_output(
    rows: Mapping[str, RequestRow], work: Workload, busy_seconds: float
) -> ModelRunnerOutput:
    """The tokens, logprobs and errors of a step's rows, which are given by request id."""
    scored = any(row.logprobs for row in rows.values())
    prompt_logprobs = {}
    errors = {}
    for row in rows.values():
        request = row.request
        if request.error:
            errors[request.id] = request.error
        # vLLM asserts that a row with no token has no prompt logprobs.
        elif request.prompt_logprobs and row.reports_prompt_logprobs:
            prompt_logprobs[request.id] = request.prompt_logprobs.tensors()
    # With async scheduling, a request that has failed is also in the next step, with no logits.
    overflows = sum(row.request.error == OVERFLOW for row in rows.values() if row.logits)
    output = runner_output(
        list(rows),
        sampled_token_ids=[row.token_ids for row in rows.values()],
        logprobs=_table(list(rows.values())) if scored else None,
        prompt_logprobs_dict=prompt_logprobs,
        cudagraph_stats=pack(work, overflows, busy_seconds),
    )
    output.errors = errors
    report_drafts(output, [row.drafts for row in rows.values()])
    return output


def _table(rows: Sequence[RequestRow]) -> LogprobsLists:
    """The rows' logprobs, padded to one width. vLLM reads of each only what its request asked."""
    scores = [score for row in rows for score in row.logprobs]
    width = max(len(score.token_ids) for score in scores)
    token_ids = np.zeros((len(scores), width), np.int32)
    logprobs = np.full((len(scores), width), -np.inf, np.float32)
    for index, score in enumerate(scores):
        token_ids[index, : len(score.token_ids)] = score.token_ids
        logprobs[index, : len(score.logprobs)] = score.logprobs
    ranks = np.array([score.rank for score in scores], np.int32)
    starts = [0, *itertools.accumulate(len(row.logprobs) for row in rows)]
    return LogprobsLists(token_ids, logprobs, ranks, starts)
