"""Load a simulator program of this release or of an earlier one."""

import tempfile
from pathlib import Path

import onnx

from vllm_qaic.backends.sim.names import VERSION, VERSION_KEY
from vllm_qaic.backends.sim.ort.session import Session
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph import names


def open_program(folder: Path, threads: int) -> Session:
    """The session for a program. One of version 1 is first migrated, in a temporary copy."""
    model = onnx.load(folder / names.GRAPH_FILE, load_external_data=False)
    version = int({fact.key: fact.value for fact in model.metadata_props}.get(VERSION_KEY, 1))
    if version > VERSION:
        raise ConfigError(f"A later release compiled {folder}. Upgrade, or compile it again.")
    if version == VERSION:
        return Session(folder / names.GRAPH_FILE, threads)
    from vllm_qaic.backends.sim.migration import migrate

    # The session maps the weights, so it needs no file once it has loaded.
    with tempfile.TemporaryDirectory(prefix="vllm-qaic-") as copy:
        migrate(folder, Path(copy))
        return Session(Path(copy) / names.GRAPH_FILE, threads)
