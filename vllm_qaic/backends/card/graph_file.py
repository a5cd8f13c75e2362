"""Save the compiler's graph beside the export's weights, so that they are not copied.

ONNX readers refuse data that is outside the graph's folder, or linked into it.
"""

import contextlib
import os
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from filelock import FileLock

from vllm_qaic.graph import names
from vllm_qaic.graph.weight_file import DerivedWeight, WeightFile

_PREFIX = "compiling-"


@contextlib.contextmanager
def graph_file(model: ir.Model, fallback: Path) -> Iterator[Path]:
    """Write the graph, and any weight that a pass has made, for as long as the block lasts.

    If the weights' folder is read-only, all goes into `fallback`.
    """
    folder = _home_of_weights(model) or fallback
    for lock in folder.glob(f"{_PREFIX}*.lock"):
        # What a killed build has left.
        with contextlib.suppress(OSError), FileLock(lock).acquire(blocking=False):
            _remove(folder, lock.stem)
    stem = f"{_PREFIX}{uuid.uuid4().hex}"
    with FileLock(folder / f"{stem}.lock"):
        try:
            WeightFile(folder, stem).adopt(model.graph)
            path = folder / f"{stem}_{names.GRAPH_FILE}"
            ir.save(model, path)
            yield path
        finally:
            _remove(folder, stem)


def _home_of_weights(model: ir.Model) -> Path | None:
    sizes: Counter[Path] = Counter()
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor) and not isinstance(tensor, DerivedWeight):
            sizes[Path(tensor.base_dir)] += tensor.nbytes
    return next((home for home, _ in sizes.most_common(1) if os.access(home, os.W_OK)), None)


def _remove(folder: Path, stem: str) -> None:
    for file in folder.glob(f"{stem}*"):
        file.unlink(missing_ok=True)
