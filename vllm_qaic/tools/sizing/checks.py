"""Refuse traffic that does not suit a model, and settings that have no estimate."""

from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.planner.records import Plan
from vllm_qaic.runtime.batching.pack import prefills_apart
from vllm_qaic.tools.sizing.dry_run import DryRun
from vllm_qaic.tools.sizing.traffic import Traffic


def check_estimate(run: DryRun, traffic: Traffic) -> None:
    """Raise a ConfigError that names the fix."""
    plan = run.plan
    if not run.product.has_speed:
        raise UnsupportedError(
            f"No speed is published for the {run.product.title}, so plan estimates none. "
            "Leave out the flags for traffic and targets."
        )
    if not has_estimate(plan):
        raise UnsupportedError(
            "plan cannot estimate the speed of speculation in runs that also prefill. "
            "Remove mixed_batches."
        )
    length = traffic.longest_prompt if run.pools else traffic.longest
    if length > plan.max_model_len:
        raise ConfigError(
            f"The longest request has {length} tokens, which is above max_model_len="
            f"{plan.max_model_len}. Set --max-model-len {length} if the model allows that, "
            "or give shorter requests."
        )
    if traffic.images:
        _check_images(plan, traffic)


def check_speculation(plan: Plan, acceptance_rate: float | None, searches: bool = False) -> None:
    """Speculation needs a rate. Only a search takes a rate with no method, and tries a lookup."""
    speculates = plan.settings.speculation is not None
    if speculates != (acceptance_rate is not None) and (speculates or not searches):
        raise ConfigError("For an estimate, give both --speculative-config and --acceptance-rate.")
    if acceptance_rate is not None and plan.settings.task != "generate":
        raise ConfigError("--acceptance-rate would have no effect: the model writes no text.")


def has_estimate(plan: Plan) -> bool:
    """Whether the cost model can time the plan's steps."""
    return not plan.settings.speculation or prefills_apart(plan.main.decoder)


def _check_images(plan: Plan, traffic: Traffic) -> None:
    media = plan.settings.media
    if not (media and (plan.encoder or plan.settings.task == "encode")):
        raise ConfigError("--images needs an engine that encodes images, and this one does not.")
    if media.lengths and traffic.image_tokens > max(media.lengths):
        raise ConfigError(
            f"--image-tokens is {traffic.image_tokens}, and the encoder takes {max(media.lengths)} "
            "at most. Lower it, or raise the limit in --mm-processor-kwargs."
        )
