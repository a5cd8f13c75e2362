"""Run vLLM's `rejection_sample` with no Triton, by swapping its three kernels for NumPy."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
import torch

from vllm_qaic.compat import kernel_references
from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import engines_with


class _Kernel:
    """A NumPy function that is launched as a Triton kernel is: `kernel[grid](...)`."""

    def __init__(self, function: Callable[..., None], parameters: str) -> None:
        self._function = function
        self.arg_names = parameters.split()  # Triton's name for them, which vLLM reads.

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self._launch

    def _launch(self, *args: Any, **named: Any) -> None:
        given = dict(zip(self.arg_names, args, strict=False)) | named
        constants = {name: given[name] for name in self.arg_names if name.isupper()}
        values = (given[name] for name in self.arg_names if name not in constants)
        arrays = (arg.numpy() if isinstance(arg, torch.Tensor) else arg for arg in values)
        self._function(*arrays, **constants)


def _requests(ends: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Each request's row in the batch, and its span of the batch's drafts."""
    return enumerate(slice(*span) for span in pairwise([0, *ends.tolist()]))


def _part(array: np.ndarray | None, span: slice) -> np.ndarray | None:
    return None if array is None else array[span]


def _greedy(*args: Any, SYNTHETIC_MODE: bool) -> None:
    from vllm_qaic.runtime.sampling.rejection import verify_greedy

    out, ends, drafts, argmax, bonus, is_greedy, _, uniform, rates = args
    for row, span in _requests(ends):
        if is_greedy is None or is_greedy[row]:
            tokens = verify_greedy(
                drafts[span],
                argmax[span],
                bonus[row].item(),
                _part(uniform, span),
                rates if SYNTHETIC_MODE else None,
            )
            out[row, : len(tokens)] = tokens


def _random(*args: Any, SYNTHETIC_MODE: bool, **_constants: object) -> None:
    from vllm_qaic.runtime.sampling.rejection import verify_random

    out, ends, drafts, draft_probs, target, bonus, recovered, uniform, is_greedy, _, _, rates = args
    for row, span in _requests(ends):
        if not is_greedy[row]:
            tokens = verify_random(
                drafts[span],
                target[span],
                _part(draft_probs, span),
                recovered[span],
                bonus[row].item(),
                uniform[span],
                rates if SYNTHETIC_MODE else None,
            )
            out[row, : len(tokens)] = tokens


def _recover(*args: Any, **_constants: object) -> None:
    from vllm_qaic.runtime.sampling.rejection import recover_tokens

    out, ends, drafts, draft_probs, target, inverse_noise, _ = args
    for row, span in _requests(ends):
        out[span] = recover_tokens(
            drafts[span], target[span], _part(draft_probs, span), inverse_noise[row]
        )


def _build(rejection_sampler: ModuleType) -> dict[str, object]:
    replacements: dict[str, object] = {}
    for name, function in (
        ("rejection_greedy_sample_kernel", _greedy),
        ("rejection_random_sample_kernel", _random),
        ("sample_recovered_tokens_kernel", _recover),
    ):
        kernel = _Kernel(function, PATCH.targets[name] or "")
        replacements |= dict.fromkeys(kernel_references(rejection_sampler, name), kernel)
    return replacements


PATCH = Patch(
    name="patch_rejection_sampler",
    module="vllm.v1.sample.rejection_sampler",
    targets={
        "rejection_greedy_sample_kernel": (
            "output_token_ids_ptr cu_num_draft_tokens_ptr draft_token_ids_ptr target_argmax_ptr "
            "bonus_token_ids_ptr is_greedy_ptr max_spec_len uniform_probs_ptr "
            "synthetic_conditional_rates_ptr SYNTHETIC_MODE"
        ),
        "rejection_random_sample_kernel": (
            "output_token_ids_ptr cu_num_draft_tokens_ptr draft_token_ids_ptr draft_probs_ptr "
            "target_probs_ptr bonus_token_ids_ptr recovered_token_ids_ptr uniform_probs_ptr "
            "is_greedy_ptr max_spec_len vocab_size synthetic_conditional_rates_ptr "
            "NO_DRAFT_PROBS SYNTHETIC_MODE"
        ),
        "sample_recovered_tokens_kernel": (
            "output_token_ids_ptr cu_num_draft_tokens_ptr draft_token_ids_ptr draft_probs_ptr "
            "target_probs_ptr inv_q_ptr vocab_size BLOCK_SIZE NO_DRAFT_PROBS USE_FP64_GUMBEL"
        ),
    },
    why="sampled drafts and synthetic acceptance use rejection_sample, whose kernels need Triton",
    remove_when="no supported vLLM has this module (it went in 0.34.0)",
    build=_build,
    required=True,
    module_is_optional=True,
    used_by=engines_with("speculation", lambda config: config.speculative_config),
)
