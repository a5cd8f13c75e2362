"""Divide the chips' cores among an engine's programs."""

from dataclasses import replace

from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import ConfigError
from vllm_qaic.planner.records import Plan, ProgramPlan


def share_chips(plan: Plan, guest: QaicConfig, parts: int) -> tuple[ProgramPlan, int | None]:
    """Make room for another program: gives the main one as it then is, and the guest's cores.

    Unless num_cores says otherwise, the guest gets one in `parts` of them. It gets 0 on the host,
    and None if it has chips of its own.
    """
    main = plan.main
    device = plan.device
    if not device.cores:
        return replace(main, is_sharing=True), 0
    chips = main.config.chips
    ours = chips.device_group or device.chip_ids or range(chips.count)
    theirs = guest.chips.device_group
    if theirs and set(theirs).isdisjoint(ours):
        return main, None
    if not theirs and guest.chips.count > chips.count:
        raise ConfigError("The second program needs more chips: give it a device_group.")
    total = device.cores - (plan.encoder.cores if plan.encoder else 0)
    second = guest.compiler.num_cores
    first = main.config.compiler.num_cores or total - (second or max(1, total // parts))
    second = second or total - first
    if min(first, second) < 1 or first + second > total:
        raise ConfigError(
            f"Two programs share {total} cores of a chip, and num_cores leaves too few. Give "
            "each its part in num_cores, or the second a device_group of its own."
        )
    return replace(main, is_sharing=True, cores=first), second
