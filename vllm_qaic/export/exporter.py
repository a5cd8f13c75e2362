"""Export a checkpoint: load it, trace it, and save the graph with its weights."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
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


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch to one thread.

    OpenMP hangs in a forked process whose parent has used it, and vLLM forks its engine.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
@quiet_libraries()
def export(
    checkpoint: Checkpoint,
    positions: int,
    folder: Path,
    task: str = "generate",
    trace: Callable[[torch.nn.Module], ir.Model] = trace_decoder,
    wrap: Callable[[torch.nn.Module], torch.nn.Module] = lambda lm: lm,
) -> None:
    """Write a graph that serves any batch, any chunk and any context up to `positions`.

    `wrap` turns the transformers model into the module that `trace` takes, and may add buffers to
    it.
    """
    lm = checkpoint.load(task)
    tabulate_rotary(lm.get_decoder() if task == "generate" else lm, positions)
    mark_experts(lm)
    wrapped = wrap(lm)
    named = (lm.named_parameters(remove_duplicate=False), lm.named_buffers(remove_duplicate=False))
    tensors = dict(itertools.chain(*named))

    model = trace(wrapped)
    attach_weights(model, tensors, folder)
    ir.save(model, folder / names.GRAPH_FILE)
