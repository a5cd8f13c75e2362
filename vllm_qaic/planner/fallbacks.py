"""Find the least that a plan must do without, on a card that fails its programs."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from vllm_qaic.config.tables import BATCH_SIZES, SKIPPABLE
from vllm_qaic.cost.memory import DoesNotFitError
from vllm_qaic.errors import CompileError, ConfigError, UnsupportedError
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.four_bit import FourBitWeights
from vllm_qaic.graph.passes.lengths import ContextLengths, SeveralLogits
from vllm_qaic.planner import features as f
from vllm_qaic.planner.features import Engine
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import Settings

# What only the user switches on. Each is left out only to find out whether it is the cause.
_ASKED = (
    *(f.SUBFUNCTIONS, f.MIXED_BATCHES, f.PAGED_KV, f.SAMPLER, f.REFINE, f.PROMPT_EMBEDS, f.LORA),
    *(f.SPECULATION, f.DENSE_EXPERTS, f.DEVICE_POOLING, f.CONTEXTS, f.BATCH_SIZES, f.STAGES),
    f.KV_TRANSFER,
    *(f.by_key(name, name) for name in ("mdts_mos", "mos")),
    f.by_key("compiler_args", "extra_args"),
)


class _Step(NamedTuple):
    """One thing to do without."""

    name: str
    drop: Callable[[Settings], Settings]
    is_asked: bool = False


class _Taken(NamedTuple):
    """A step, and how the card failed just before it."""

    step: _Step
    failure: str


def fall_back(
    settings: Settings, replan: Callable[[Settings], Plan], failure_of: Callable[[Plan], str | None]
) -> tuple[Plan, list[str]]:
    """A plan for which `failure_of` gives None, and a line on each thing that it does without.

    Raises an UnsupportedError if the card fails something that the user asked for, and a
    CompileError if it fails every plan.
    """

    def without(taken: Sequence[_Taken]) -> Plan:
        changed = settings
        for step, _ in taken:
            changed = step.drop(changed)
        return replan(changed)

    plan = replan(settings)
    taken: list[_Taken] = []
    too_large = ""
    while failure := failure_of(plan):
        for step in _steps(plan):
            try:
                simpler = without([*taken, _Taken(step, failure)])
            except DoesNotFitError as error:
                too_large = f"\nIt could not be tried without {step.name}: {error}"
            except ConfigError:
                continue
            else:
                if _programs(simpler) != _programs(plan):
                    break
        else:
            raise CompileError(
                f"The card fails a small copy of the model, even in its plainest form. {failure}"
                f"{too_large}\n`vllm-qaic doctor --self-test` says more. To compile the model all "
                'the same, set card_trial to false, perhaps with the preset "baseline".'
            )
        taken.append(_Taken(step, failure))
        plan = simpler

    # The last step has cured it. Any before it may have been needless.
    for entry in taken[-2::-1]:
        others = [other for other in taken if other.step != entry.step]
        try:
            fuller = without(others)
        except ConfigError:
            continue
        if failure := failure_of(fuller):
            taken[taken.index(entry)] = entry._replace(failure=failure)
        else:
            taken = others
            plan = fuller
    for step, failure in taken:
        if step.is_asked:
            raise UnsupportedError(
                f"The card fails a small copy of the model with {step.name}, and passes it "
                f"without. Remove that setting. {failure}"
            )
    lines = (
        f"The card fails a small copy with {step.name}, so it is left out. {why}"
        for step, why in taken
    )
    return plan, [line.partition("\n")[0] for line in lines]


def _programs(plan: Plan) -> list[object]:
    return [(program.spec, program.config.compiler) for program in plan.programs.values()]


def _steps(plan: Plan) -> Iterator[_Step]:
    """All that a plan might do without, with what cards have not shown first."""
    yield _Step("the tuned settings", lambda s: s.with_keys(use_tuning=False))
    passes = (own for program in plan.programs.values() for own in program.spec.passes[::-1])
    for name in dict.fromkeys(type(own).__name__ for own in passes if not own.is_shown):
        # Experts stay 4-bit only in the dense form.
        if name in (ExpertForms.__name__, FourBitWeights.__name__):
            if not plan.settings.config.passes.expert_form:
                yield _Step(
                    "the dense form of experts", lambda s: s.with_keys(expert_form="gathered")
                )
        elif name in SKIPPABLE:
            yield _skipping(name)
    if plan.main.config.compiler.stages != plan.settings.config.compiler.stages:
        yield _Step("a producer's stages", _in_one_stage)
    # Cards have shown each of these, and not all in one program.
    yield from map(_skipping, (SeveralLogits.__name__, ContextLengths.__name__, BATCH_SIZES))
    yield from map(_skipping, SKIPPABLE)
    assert f.PREFIX_CACHING.switch_off
    yield _Step(f.PREFIX_CACHING.name, f.PREFIX_CACHING.switch_off)
    yield _Step("all that is not the baseline's", lambda s: s.with_keys(preset="baseline"))

    engine = Engine(plan.settings, plan.main.model, plan.device)
    for feature in _ASKED:
        if feature.switch_off and feature.is_on(engine):
            yield _Step(feature.name, feature.switch_off, is_asked=True)


def _in_one_stage(settings: Settings) -> Settings:
    return settings.with_keys(explicit=settings.config.explicit | {"stages"})


def _skipping(name: str) -> _Step:
    def drop(settings: Settings) -> Settings:
        skipped = {*settings.config.passes.skip_passes, name}
        return settings.with_keys(skip_passes=tuple(sorted(skipped)))

    return _Step(name, drop)
