"""Build a tiny model, and try on it each thing that the plugin assumes of a card."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from vllm_qaic.cli.output import Check, explain
from vllm_qaic.cli.self_test import probes
from vllm_qaic.cli.self_test.bench import Bench, Skipped
from vllm_qaic.cli.self_test.gil import waiting_releases_the_gil
from vllm_qaic.config import QaicConfig

# If one of these fails, there is nothing to try the others on.
_STEPS = {
    "opset 18 and our operators compile": probes.compiles,
    "the program loads": probes.loads,
}
_PROBES = {
    # First, while the retained state is as the device made it.
    "fresh state does not leak": probes.fresh_state,
    "logits match transformers": probes.logits,
    "skipped reads do not leak": probes.skipped_reads,
    "padded writes are dropped": probes.padded_writes,
    "idle rows change nothing": probes.idle_rows,
    "queued runs keep their order": probes.queued_runs,
    "slices move to another slot": probes.slices,
    "an MXINT8 cache stays close": probes.mxint8_logits,
    "MXINT8 slices move to another slot": probes.mxint8_slices,
    "MXFP6 rounding agrees with ours": probes.mxfp6_rounding,
    "waiting releases the GIL": waiting_releases_the_gil,
}


def self_test(config: QaicConfig) -> Iterator[Check]:
    with (
        tempfile.TemporaryDirectory(prefix="vllm-qaic-") as folder,
        closing(Bench(Path(folder), config)) as bench,
    ):
        blocked = False
        for name, probe in (_STEPS | _PROBES).items():
            try:
                if blocked:
                    raise Skipped("there is no program to run")
                yield Check(name, "pass", probe(bench))
            except Skipped as reason:
                yield Check(name, "skipped", str(reason))
            except Exception as error:
                # The next probe gets a new device, and so does not inherit this failure.
                bench.close()
                blocked = name in _STEPS
                yield Check(name, "fail", explain(error))
