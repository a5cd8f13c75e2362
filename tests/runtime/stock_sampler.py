"""vLLM's own sampler, run on the host: its V1 sampler, or in later releases its CPU runner's."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from vllm_qaic.compat import import_if_present

OLDER = import_if_present("vllm.v1.sample.sampler")
PROMPT = [3, 7, 7, 900, 1499]


@torch.compiler.set_stance("force_eager")
def stock_scores(row, params, output, mode):
    """What vLLM reports for every token of the row, and the token that it takes if greedy."""
    return (_older_scores if OLDER else _newer_scores)(row, params, output, mode)


@torch.compiler.set_stance("force_eager")
def stock_logprobs(logits, count, token):
    """A token's logprob and rank, with the `count` likeliest."""
    if OLDER:
        return OLDER.Sampler.gather_logprobs(logits.log_softmax(-1), count, token)
    from vllm.v1.worker.cpu.logprob import compute_topk_scores

    return compute_topk_scores(logits, count, token)


@mock.patch("vllm.v1.sample.ops.topk_topp_sampler.HAS_TRITON", False)
@mock.patch("vllm.v1.sample.ops.penalties.PIN_MEMORY", False)
@mock.patch("vllm.utils.torch_utils.PIN_MEMORY", False)
def _older_scores(row, params, output, mode):
    from vllm.v1.sample import logits_processor as processors
    from vllm.v1.sample import metadata

    config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=1))
    kinds = ("MinTokens", "LogitBias", "MinP")
    built = [getattr(processors, f"{k}LogitsProcessor")(config, "cpu", False) for k in kinds]
    for processor in built:
        processor.update_state(processors.BatchUpdate(1, [], [(0, params, PROMPT, output)], []))
    forbidden = None
    if params.allowed_token_ids:
        forbidden = torch.ones(1, len(row), dtype=torch.bool)
        forbidden[0, params.allowed_token_ids] = False
    settings = metadata.SamplingMetadata(
        temperature=torch.tensor([params.temperature]),
        all_greedy=params.temperature == 0,
        all_random=params.temperature != 0,
        top_p=torch.tensor([params.top_p]) if params.top_p < 1 else None,
        top_k=torch.tensor([params.top_k]) if params.top_k > 0 else None,
        generators={},
        max_num_logprobs=-1,
        no_penalties=False,
        prompt_token_ids=torch.tensor([PROMPT]),
        frequency_penalties=torch.tensor([params.frequency_penalty]),
        presence_penalties=torch.tensor([params.presence_penalty]),
        repetition_penalties=torch.tensor([params.repetition_penalty]),
        output_token_ids=[output],
        allowed_token_ids_mask=forbidden,
        bad_words_token_ids={0: params.bad_words_token_ids or []},
        logitsprocs=processors.LogitsProcessors(built),
    )
    result = OLDER.Sampler(mode)(torch.tensor(row[None]), settings)
    return result.logprobs_tensors.logprobs[0].numpy(), result.sampled_token_ids.item()


def _newer_scores(row, params, output, mode):
    from vllm.v1.worker.cpu.sampler import CPUSampler
    from vllm.v1.worker.cpu.states import CPURequestState

    if params.allowed_token_ids or params.logit_bias or params.min_tokens:
        pytest.skip("this vLLM applies these rules in a kernel that only its CPU build has")
    tokens, cpu = [*PROMPT, *output], torch.device("cpu")
    requests = CPURequestState(1, 64, 64, len(row), cpu)
    requests.add_request("", len(PROMPT), tokens, len(tokens) - 1, max_tokens=16)
    sampler = CPUSampler(SimpleNamespace(reasoning_config=None), 1, len(row), cpu, requests, mode)
    sampler.add_request(0, params)
    logits, first = torch.tensor(row[None]), torch.zeros(1, dtype=torch.int32)
    last = torch.tensor([len(tokens) - 1]), torch.tensor(tokens[-1:])
    # Its draw is a kernel that only the CPU build has.
    processed = sampler.apply_sampling_params(
        logits.clone(), first, first, first.numpy(), *last, first, np.array([len(tokens)])
    )
    scores = (processed if mode.startswith("processed") else logits)[0]
    return (scores.log_softmax(-1) if mode.endswith("logprobs") else scores).numpy(), int(
        processed.argmax()
    )
