"""Put together an engine's speculation, from its plan and its loaded programs."""

from typing import TYPE_CHECKING

import numpy as np

from vllm_qaic.backends.protocol import Device
from vllm_qaic.checkpoints.draft_head import find_head_checkpoint
from vllm_qaic.features.spec_decode.back_off import BackOff
from vllm_qaic.features.spec_decode.costs import MeasuredCosts, RunCosts, ShapeCosts
from vllm_qaic.features.spec_decode.draft_model import DraftModelProposer, greedy_draft
from vllm_qaic.features.spec_decode.head_proposer import HeadProposer
from vllm_qaic.features.spec_decode.head_slots import TargetWithHead
from vllm_qaic.features.spec_decode.ngram import NgramProposer
from vllm_qaic.features.spec_decode.proposer import Proposer
from vllm_qaic.features.spec_decode.rejection_sampler import RejectionSampler
from vllm_qaic.features.spec_decode.speculator import Speculator
from vllm_qaic.features.spec_decode.suffix import SuffixProposer
from vllm_qaic.planner.decoders import DecoderPlan
from vllm_qaic.planner.heads import HeadPlan
from vllm_qaic.runtime.sampling import Sampler

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig


def start_speculation(
    vllm_config: "VllmConfig", target: Device, draft: Device | None, sampler: Sampler
) -> tuple[Speculator, Device]:
    """The speculator, and the device that the runner is to use in place of the target's."""
    settings = vllm_config.speculative_config
    plan = vllm_config.qaic_plan
    rejection_sampler = RejectionSampler(sampler, settings.synthetic_acceptance_rates)
    back_off = None
    # Synthetic rates are for measuring a fixed number of drafts.
    if plan.config.adaptive_speculation and settings.synthetic_acceptance_rates is None:
        draft_costs = _costs(plan.draft, draft) if draft else None
        back_off = BackOff(_costs(plan, target), draft_costs, plan.spec.slots)
    samples_drafts = settings.draft_sample_method == "probabilistic"
    choose = rejection_sampler.sample_draft if samples_drafts else greedy_draft
    proposer: Proposer
    if draft is None:
        proposer = _lookup_proposer(settings)
    elif isinstance(plan.draft, HeadPlan):
        target = TargetWithHead(target, draft)
        ids = _target_ids(vllm_config, plan.draft)
        proposer = HeadProposer(target, draft, plan.draft.cheapest_first, choose, ids)
    else:
        proposer = DraftModelProposer(draft, plan.draft.cheapest_first, choose)
    return Speculator(vllm_config, plan.spec, proposer, rejection_sampler, back_off), target


def _costs(plan: DecoderPlan, device: Device) -> RunCosts:
    if plan.backend.name == "sim":
        return MeasuredCosts(device, plan.cheapest_first)
    return ShapeCosts(plan.cheapest_first)


def _target_ids(vllm_config: "VllmConfig", plan: HeadPlan) -> np.ndarray | None:
    if plan.backend.computes:
        return find_head_checkpoint(vllm_config, plan.model).target_ids()
    return np.arange(plan.logits_width)


def _lookup_proposer(settings: "SpeculativeConfig") -> Proposer:
    if settings.method == "ngram":
        return NgramProposer(settings.prompt_lookup_min, settings.prompt_lookup_max)
    return SuffixProposer(
        settings.suffix_decoding_max_tree_depth,
        settings.suffix_decoding_max_cached_requests,
        settings.suffix_decoding_max_spec_factor,
        settings.suffix_decoding_min_token_prob,
    )
