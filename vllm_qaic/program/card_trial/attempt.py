"""Compile a small copy, run it on the card, and say whether it was right."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.card.processes import in_own_process
from vllm_qaic.backends.protocol import Backend, Device
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import Formats
from vllm_qaic.errors import (
    CacheError,
    ChipsTakenError,
    CompileError,
    DeviceError,
    SlicesError,
    UnsupportedError,
)
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.program.card_trial.copies import Copy
from vllm_qaic.program.card_trial.decoders import DecoderCheck
from vllm_qaic.program.card_trial.encoders import EncoderCheck
from vllm_qaic.program.card_trial.expected import Expected
from vllm_qaic.store import Store

# Shares of the results' spread. A card's rounding to the MX formats is not published, so it may
# differ from the reference's in any weight.
_TOLERANCE = 0.05
_MX_TOLERANCE = 0.3
# A copy that is sensitive to rounding may be off by so many times what rounding does on the host.
_TIMES_ROUNDING = 3
_LARGEST_TOLERANCE = 0.9
# Rounding can tip a token's choice of experts, so only this share of the rows must then agree.
_SHARE_WITH_EXPERTS = 0.7

Timer = Callable[[Device], Iterable[float]]


class Outcome(NamedTuple):
    """What came of one program on the card."""

    # In sentences, or None if the program was right and retained its state.
    failure: str | None = None
    # What the timer gave, if there was one.
    seconds: tuple[float, ...] = ()


def attempt(copy: Copy, backend: Backend, store: Store, timer: Timer | None = None) -> Outcome:
    """This takes another process, so that a crash of the runtime is only a failure.

    Raises an UnsupportedError if the copy fails on the host, which says nothing of the card.
    """
    try:
        return in_own_process(_attempt, copy, backend, store, timer)
    except ChipsTakenError:
        raise
    except (CompileError, DeviceError) as error:
        return Outcome(str(error))


def _attempt(copy: Copy, backend: Backend, store: Store, timer: Timer | None) -> Outcome:
    spec = copy.program.spec
    try:
        check = _check_for(copy, store)
        graph = copy.build(store).graph()
    except CacheError:
        raise
    except Exception as error:  # A model's own code can raise anything.
        raise UnsupportedError(f"The copy fails on the host: {error!r}") from None

    with store.scratch() as scratch:
        folder = scratch.root
        folder.mkdir(parents=True)
        backend.compile(graph, spec, folder)
        if isinstance(check, EncoderCheck):
            assert not isinstance(spec, ProgramSpec)
            with closing(backend.load_encoder(folder, spec)) as encoder:
                return Outcome(_failure(copy, store, check.expected, [*check.errors(encoder)]))
        assert isinstance(spec, ProgramSpec)
        has_slices = copy.program.config.compiler.split_retained_state_io is not False
        try:
            # Loading probes that the program retains its state.
            device = backend.load(folder, spec, transfers=has_slices)
        except SlicesError as error:
            return Outcome(str(error))
        with closing(device):
            if copy.needs_slices and device.transfer_fault:
                return Outcome(f"Slices of its state cannot be copied: {device.transfer_fault}.")
            failure = _failure(copy, store, check.expected, [*check.errors(device)])
            return Outcome(failure, tuple(timer(device)) if timer and not failure else ())


def _check_for(copy: Copy, store: Store, in_fp16: bool = False) -> DecoderCheck | EncoderCheck:
    threads = copy.program.config.device.max_cpu_threads
    keys = dict(backend="reference", max_cpu_threads=threads, reference_fp16=in_fp16)
    kind = DecoderCheck if isinstance(copy.program.spec, ProgramSpec) else EncoderCheck
    return kind(copy, select_backend(QaicConfig().updated(**keys)), store)


def _failure(
    copy: Copy, store: Store, expected: Expected, cases: Sequence[tuple[str, list[float]]]
) -> str | None:
    """A sentence on the first case that is further off than rounding explains, if one is."""
    program = copy.program
    share = _SHARE_WITH_EXPERTS if program.model.size.experts else 1
    errors = [(what, np.quantile(each, share, method="lower")) for what, each in cases]
    tolerance = _TOLERANCE if program.spec.formats == Formats() else _MX_TOLERANCE
    if all(error <= tolerance for _, error in errors):
        return None
    # The same graph in fp16 and with no MX format shows what rounding does to this copy.
    plain = replace(program, spec=replace(program.spec, formats=Formats()))
    rounded = _check_for(copy._replace(program=plain), store, in_fp16=True).expected.arrays
    rounding = np.quantile([*map(expected.error, rounded, rounded.values())], share)
    tolerance = min(_LARGEST_TOLERANCE, max(tolerance, _TIMES_ROUNDING * float(rounding)))
    for what, error in errors:
        if not error <= tolerance:
            return (
                f"For {what}, its results differ from the reference's by {error:.0%} of their "
                f"spread, and {tolerance:.0%} is allowed."
            )
    return None
