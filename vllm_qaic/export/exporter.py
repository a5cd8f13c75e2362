"""The export, start to end."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
import torch

from vllm_qaic.export.checkpoint import Checkpoint
from vllm_qaic.export.rotary import tabulate_rotary
from vllm_qaic.export.trace import trace
from vllm_qaic.export.weights import attach_weights
from vllm_qaic.export.wiring import wire
from vllm_qaic.graph import names


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """OpenMP hangs in a forked process whose parent has used it, and vLLM forks its engine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def export(checkpoint: Checkpoint, positions: int, folder: Path) -> None:
    """Write a graph that serves any batch, any chunk and any context up to `positions`."""
    lm = checkpoint.load()
    tabulate_rotary(lm, positions)
    named = itertools.chain(lm.named_parameters(remove_duplicate=False), lm.named_buffers())
    tensors = {name: tensor.detach() for name, tensor in named}

    model = trace(lm)
    wire(model)
    attach_weights(model, tensors, folder)
    ir.save(model, folder / names.GRAPH_FILE)
