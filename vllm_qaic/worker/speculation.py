"""Put together an engine's speculation, from its plan and its loaded programs."""

import importlib
from typing import TYPE_CHECKING

from vllm_qaic.backends.protocol import Device
from vllm_qaic.features import spec_decode
from vllm_qaic.features.spec_decode.back_off import BackOff
from vllm_qaic.features.spec_decode.costs import MeasuredCosts, RunCosts, ShapeCosts
from vllm_qaic.features.spec_decode.draft_model import greedy_draft
from vllm_qaic.features.spec_decode.proposer import DraftProgram, Parts
from vllm_qaic.features.spec_decode.rejection_sampler import RejectionSampler
from vllm_qaic.features.spec_decode.speculator import Speculator
from vllm_qaic.planner.records import Plan, ProgramPlan
from vllm_qaic.runtime.sampling import Sampler

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def start_speculation(
    vllm_config: "VllmConfig", target: Device, draft: Device | None, sampler: Sampler
) -> tuple[Speculator, Device]:
    """The speculator, and the device that the runner is to use in place of the target's."""
    plan: Plan = vllm_config.qaic_plan
    settings = plan.settings.speculation
    assert settings is not None
    rates = vllm_config.speculative_config.synthetic_acceptance_rates
    rejection_sampler = RejectionSampler(sampler, rates)

    def costs(program: ProgramPlan, device: Device) -> RunCosts:
        shapes = program.cheapest_first
        return ShapeCosts(shapes) if plan.device.pads else MeasuredCosts(device, shapes)

    program = None
    if plan.draft and draft:
        choose = greedy_draft if settings.is_greedy else rejection_sampler.sample_draft
        program = DraftProgram(draft, plan.draft.cheapest_first, choose)
    module = importlib.import_module(f"{spec_decode.__name__}.{settings.method.module}")
    proposer = module.start(Parts(vllm_config, target, program))
    back_off = None
    config = plan.main.config
    # Synthetic rates are for measuring a fixed number of drafts.
    if config.speculation.adaptive_speculation and rates is None and not config.shapes.prefill_only:
        draft_costs = proposer.costs or (costs(plan.draft, draft) if plan.draft and draft else None)
        back_off = BackOff(costs(plan.main, target), draft_costs, plan.spec.slots)
    speculator = Speculator(vllm_config, target.spec, proposer, rejection_sampler, back_off)
    return speculator, proposer.target or target
