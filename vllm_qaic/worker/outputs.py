"""A step's results, in the form that vLLM's scheduler reads."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

from vllm_qaic.compat import runner_output
from vllm_qaic.cost.padding import Workload
from vllm_qaic.cost.stats import pack
from vllm_qaic.worker.step import Entry


def step_output(entries: Mapping[str, Entry], work: Workload) -> ModelRunnerOutput:
    scored = any(entry.logprobs for entry in entries.values())
    prompt_logprobs = {}
    for request, entry in ((entry.request, entry) for entry in entries.values()):
        if request.prompt_scores and entry.reports_prompt:
            prompt_logprobs[request.id] = request.prompt_scores.tensors()
    return runner_output(
        list(entries),
        sampled_token_ids=[entry.token_ids for entry in entries.values()],
        logprobs=_table(list(entries.values())) if scored else None,
        prompt_logprobs_dict=prompt_logprobs,
        cudagraph_stats=pack(work),
    )


def _table(entries: Sequence[Entry]) -> LogprobsLists:
    """vLLM wants one width for all rows, and reads of each only what its request asked for."""
    rows = [row for entry in entries for row in entry.logprobs]
    width = max(len(row.token_ids) for row in rows)
    token_ids = np.zeros((len(rows), width), np.int32)
    logprobs = np.full((len(rows), width), -np.inf, np.float32)
    for index, row in enumerate(rows):
        token_ids[index, : len(row.token_ids)] = row.token_ids
        logprobs[index, : len(row.logprobs)] = row.logprobs
    ranks = np.array([row.rank for row in rows], np.int32)
    starts = [0, *itertools.accumulate(len(entry.logprobs) for entry in entries)]
    return LogprobsLists(token_ids, logprobs, ranks, starts)
