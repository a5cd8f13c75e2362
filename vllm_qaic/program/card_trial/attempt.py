"""Compile a small copy, run it on the card, and say whether it was right."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.card.processes import in_own_process
from vllm_qaic.backends.protocol import Backend, Device
from vllm_qaic.config import QaicConfig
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
from vllm_qaic.store import Store

# Shares of the logits' spread. Unrelated logits differ by 1.4. A card's rounding to the MX formats
# is not published, so it may differ from the reference's in any weight.
_TOLERANCE = 0.05
_MX_TOLERANCE = 0.3
# Rounding can tip a token's choice of experts, so only this share of the rows must then agree.
_SHARE_WITH_EXPERTS = 0.7


class Outcome(NamedTuple):
    """What came of one program on the card."""

    # In sentences, or None if the program was right and retained its state.
    failure: str | None = None
    # The time of a run of each shape, if they were timed.
    seconds: tuple[float, ...] = ()


def attempt(
    copy: Copy,
    backend: Backend,
    store: Store,
    timer: Callable[[Device], Iterable[float]] | None = None,
) -> Outcome:
    """This takes another process, so that a crash of the runtime is only a failure.

    Raises an UnsupportedError if the copy fails on the host, which says nothing of the card.
    """
    try:
        return in_own_process(_attempt, copy, backend, store, timer)
    except ChipsTakenError:
        raise
    except (CompileError, DeviceError, SlicesError) as error:
        return Outcome(str(error))


def _attempt(
    copy: Copy, backend: Backend, store: Store, timer: Callable[[Device], Iterable[float]] | None
) -> Outcome:
    spec = copy.program.spec
    threads = copy.program.config.device.max_cpu_threads
    reference = select_backend(QaicConfig().updated(backend="reference", max_cpu_threads=threads))
    try:
        kind = DecoderCheck if isinstance(spec, ProgramSpec) else EncoderCheck
        check = kind(copy, reference, store)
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
                return Outcome(_first_failure(copy, check.errors(encoder)))
        assert isinstance(spec, ProgramSpec)
        # Loading probes that the program retains its state.
        with closing(backend.load(folder, spec, transfers=False)) as device:
            failure = _first_failure(copy, check.errors(device))
            return Outcome(failure, tuple(timer(device)) if timer and not failure else ())


def _first_failure(copy: Copy, cases: Iterable[tuple[str, list[float]]]) -> str | None:
    formats = copy.program.spec.formats
    tolerance = _MX_TOLERANCE if formats.mxfp6 or formats.mxint8_kv else _TOLERANCE
    share = _SHARE_WITH_EXPERTS if copy.program.model.size.experts else 1
    for what, errors in cases:
        error = np.quantile(errors, share, method="lower")
        if not error <= tolerance:
            return (
                f"For {what}, its results differ from the reference's by {error:.0%} of their "
                f"spread, and {tolerance:.0%} is allowed."
            )
    return None
