"""The export, start to end."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
import torch

from vllm_qaic.export.checkpoint import Checkpoint
from vllm_qaic.export.decoder import trace_decoder
from vllm_qaic.export.experts import mark_experts
from vllm_qaic.export.rotary import tabulate_rotary
from vllm_qaic.export.weights import attach_weights
from vllm_qaic.graph import names
from vllm_qaic.models.quiet import quiet_libraries
from vllm_qaic.multimodal.graph import tower_module, trace_tower
from vllm_qaic.pooling.trace import trace_pooling


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """OpenMP hangs in a forked process whose parent has used it, and vLLM forks its engine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
@quiet_libraries()
def export(checkpoint: Checkpoint, positions: int, folder: Path, task: str = "generate") -> None:
    """Write a graph that serves any batch, any chunk and any context up to `positions`."""
    lm = checkpoint.load(task)
    tabulate_rotary(lm.get_decoder() if task == "generate" else lm, positions)
    mark_experts(lm)
    tower = tower_module(lm) if task == "encode" else None
    named = (lm.named_parameters(remove_duplicate=False), lm.named_buffers(remove_duplicate=False))
    tensors = dict(itertools.chain(*named))

    if tower:
        model = trace_tower(tower)
    else:
        model = trace_decoder(lm) if task == "generate" else trace_pooling(lm, task)
    attach_weights(model, tensors, folder)
    ir.save(model, folder / names.GRAPH_FILE)
