"""Load a decoder's program, and let it do only what its probe has shown to work."""

import logging
from collections.abc import Callable

from vllm_qaic.backends.card.device import CardDevice
from vllm_qaic.backends.card.probe import LostState, Probe
from vllm_qaic.backends.paged import with_slots
from vllm_qaic.errors import DeviceError, SlicesError
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.signature import Indexing

logger = logging.getLogger(f"vllm.{__name__}")


def load_probed(load: Callable[[], CardDevice], transfers: bool) -> CardDevice:
    """Call `load`, and raise unless the program retains its state.

    With `transfers`, also find out whether slices of the state can be copied.
    """
    device = load()
    try:
        fault, takes_offsets = _probe(device, transfers)
    except BaseException:
        device.close()
        raise
    if device.is_closed:
        # A slice that the runtime refuses is a failed run, which releases the chips.
        device = load()
    device.transfer_fault = fault
    device.takes_offsets = takes_offsets
    return device


def _probe(device: CardDevice, transfers: bool) -> tuple[str | None, bool]:
    """Give the reason why transfers fail, if they do, and whether a slice may start past 0."""
    probe = Probe(with_slots(device), device.vocab_size)
    spec = device.spec
    # With these, the program cannot even run unless the host has written its part of the state.
    feature = None
    if (adapters := spec.find(Adapters)) and adapters.max_loras:
        feature = "enable_lora"
    elif device.signature.states_with(Indexing.STATIC):
        feature = "Whisper"

    fault = device.transfer_fault or _fault_of(probe.check_host_written_state)
    if feature and fault:
        raise SlicesError(feature, fault)
    if lost := _fault_of(probe.check_retention):
        if feature:
            lost += f". The cause may also be in slices of its state, which {feature} needs"
        raise DeviceError(f"The program failed its check on the card: {lost}.")
    if not (transfers or feature):
        return "its slices were not probed", False
    if fault := fault or _fault_of(probe.check_slices):
        if feature:
            raise SlicesError(feature, fault)
        return fault, False

    device.takes_offsets = True
    if refusal := _fault_of(probe.check_offsets):
        logger.info("Slices will start at position 0, which copies more: %s.", refusal)
    return None, refusal is None


def _fault_of(check: Callable[[], None]) -> str | None:
    try:
        check()
    except LostState:
        raise
    except DeviceError as error:
        return str(error).removesuffix(".")
    return None
