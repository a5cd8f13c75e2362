"""Probes of a program on several chips."""

from vllm_qaic.backends.card import CardBackend
from vllm_qaic.backends.card.chips import list_chips
from vllm_qaic.errors import DeviceError
from vllm_qaic.tools.conformance.self_test import state
from vllm_qaic.tools.conformance.self_test.bench import (
    Bench,
    Mismatch,
    Program,
    Skipped,
    compare,
    whole_context,
)

# The least that one chip may hold, as a part of what the fullest holds.
_EVEN = 0.8


def retained(bench: Bench) -> str:
    """Check that a program on several chips retains its state from run to run."""
    return state.retained(bench, _on_several(bench))


def even_memory(bench: Bench) -> str:
    """Check that each chip holds about the same share of a program, as the planner assumes."""
    program = _on_several(bench)
    assert isinstance(bench.backend, CardBackend)
    bench.build(program)
    before = {chip.id: chip.free_memory for chip in list_chips(bench.backend.sdk)}
    bench.device(program)
    taken = [before[chip.id] - chip.free_memory for chip in list_chips(bench.backend.sdk)]
    shares = sorted(taken)[-program.chips :]
    if shares[-1] <= 0:
        raise Skipped("qaic-util shows no memory in use")
    finding = f"its chips hold from {shares[0] / 2**20:.0f} to {shares[-1] / 2**20:.0f} MiB"
    if shares[0] < _EVEN * shares[-1]:
        raise Mismatch(finding)
    return finding


def slices_between_chips(bench: Bench) -> str:
    """Check that KV from a program on several chips serves a program on one."""
    return state.transfer_between(bench, _on_several(bench), Program(chips=1))


def stages(bench: Bench) -> str:
    """Compare the logits of a program that is split into two pipeline stages."""
    program = _on_several(bench)._replace(chips=2, stages=2)
    return compare(*whole_context(bench, program), bench.tolerance)


def _on_several(bench: Bench) -> Program:
    if not isinstance(bench.backend, CardBackend):
        raise Skipped("only the card back end has chips")
    program = Program(chips=max(2, bench.backend.chips))
    group = bench.config.chips.device_group
    if group and len(group) < program.chips:
        raise Skipped("the settings name one chip only")
    bench.close()
    try:
        bench.backend_for(program)
    except DeviceError:
        raise Skipped(f"it needs {program.chips} idle chips with MDP+") from None
    return program
