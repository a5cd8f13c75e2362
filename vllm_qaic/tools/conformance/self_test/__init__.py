"""Build tiny models, and try on them each thing that the plugin assumes of a card."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import explain
from vllm_qaic.tools.conformance.check import Check
from vllm_qaic.tools.conformance.self_test import (
    accuracy,
    chips,
    features,
    gil,
    shapes,
    state,
    switches,
)
from vllm_qaic.tools.conformance.self_test.bench import Bench, Skipped

# Each probe says what it found, or raises.
PROBES: dict[str, Callable[[Bench], str]] = {
    "opset 17 and our operators compile": accuracy.compiles,
    "the program loads": accuracy.loads,
    # First, while the retained state is as the device made it.
    "fresh state does not leak": state.fresh_state,
    "state is retained": state.retained,
    "logits match transformers": accuracy.logits,
    "skipped reads do not leak": state.skipped_reads,
    "padded writes are dropped": state.padded_writes,
    "idle rows change nothing": state.idle_rows,
    "queued runs keep their order": state.queued_runs,
    "slices move to another slot": state.slices,
    "slices move to a program of other shapes": state.slices_between_shapes,
    "an engine's check at load passes": state.check_at_load,
    "waiting releases the GIL": gil.waiting_releases_the_gil,
    "an MXINT8 cache stays close": accuracy.mxint8_logits,
    "MXINT8 slices move to another slot": state.mxint8_slices,
    "MXFP6 rounds by a known rule": accuracy.mxfp6_rounding,
    "a default engine's shapes run": shapes.default_shapes,
    "the shapes for drafts run": shapes.draft_shapes,
    "more than 10 shapes run, or are refused": shapes.many_shapes,
    "LoRA matrices stay in place": features.lora,
    "the sampler draws as the host does": features.sampler,
    "subfunctions match transformers": features.subfunctions,
    "a hybrid matches transformers": accuracy.hybrid,
    "experts match transformers": accuracy.experts,
    **switches.PROBES,
    "several chips retain state": chips.retained,
    "several chips share the memory evenly": chips.even_memory,
    "slices move to a program on other chips": chips.slices_between_chips,
    "two stages match transformers": chips.stages,
}


def self_test(config: QaicConfig) -> Iterator[Check]:
    """Run every probe in order, whatever came of the others, and yield each one's result."""
    with (
        tempfile.TemporaryDirectory(prefix="vllm-qaic-") as folder,
        closing(Bench(Path(folder), config)) as bench,
    ):
        for name, probe in PROBES.items():
            try:
                check = Check(name, "pass", probe(bench))
            except Skipped as reason:
                check = Check(name, "skipped", str(reason))
            except Exception as error:
                # The next probe gets a new device, and so does not inherit this failure.
                bench.close()
                check = Check(name, "fail", explain(error))
            # The report comes at the end, which a runtime that hangs or crashes would never reach.
            print(f"{check.result}: {name}: {check.detail}", file=sys.stderr, flush=True)
            yield check
