"""Export a checkpoint: load it, trace it, and save the graph with its weights."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.export.alibi import mark_alibi
from vllm_qaic.export.decoder import trace_decoder
from vllm_qaic.export.encoders import encoder_module, trace_encoder
from vllm_qaic.export.experts import mark_experts
from vllm_qaic.export.latent import keep_latents
from vllm_qaic.export.pooling import trace_chunked, trace_pooling
from vllm_qaic.export.query_scales import tabulate_query_scales
from vllm_qaic.export.rotary import tabulate_rotary
from vllm_qaic.export.scaled_experts import mark_scaled_experts
from vllm_qaic.export.weights import attach_weights, declare_weights
from vllm_qaic.graph.stored_weights import save_export
from vllm_qaic.models.architectures import meta_model
from vllm_qaic.models.four_bit import four_bit_layouts
from vllm_qaic.models.quiet import quiet_libraries
from vllm_qaic.models.rope_config import rotary_modules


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
    in_chunks: bool = False,
) -> None:
    """Write a graph that serves any batch, any chunk and any context up to `positions`.

    With `in_chunks`, a model that pools gets a decoder's graph, with a KV cache.
    """
    model, tensors = _trace(checkpoint.load(task), positions, task, in_chunks)
    attach_weights(model, tensors, folder)
    save_export(model, folder)


@one_thread()
@quiet_libraries()
def trace_without_weights(
    config: PreTrainedConfig, task: str = "generate", in_chunks: bool = False
) -> ir.Model:
    """An exported graph, from its config alone. It can be measured, and not run."""
    lm = meta_model(config, task).float().eval()
    for _, rotary in rotary_modules(lm.get_decoder() if task == "generate" else lm):
        # Its table is computed from its frequencies, whose values do not matter here.
        for frequencies in rotary.to_empty(device="cpu").buffers():
            frequencies.fill_(1)
    # A run reads only its tokens' rows, so the table's length does not matter.
    model, tensors = _trace(lm, 2, task, in_chunks)
    declare_weights(model, tensors, four_bit_layouts(config))
    return model


def _trace(
    lm: PreTrainedModel, positions: int, task: str, in_chunks: bool
) -> tuple[ir.Model, dict[str, torch.Tensor]]:
    """The graph, and the tensors that its weights stand for."""
    tabulate_rotary(lm.get_decoder() if task == "generate" else lm, positions)
    mark_experts(lm)
    if task == "generate":
        _prepare_decoder(lm, positions)
    # An encoder's module may add buffers to the model.
    encoder = encoder_module(lm) if task == "encode" else None
    tensors = _named_tensors(lm)
    if encoder:
        return trace_encoder(encoder), tensors
    if task == "generate":
        return trace_decoder(lm), tensors
    return trace_chunked(lm) if in_chunks else trace_pooling(lm, task), tensors


def _prepare_decoder(lm: PreTrainedModel, positions: int) -> None:
    """Change the modules that only a decoder's trace replaces. They may gain buffers."""
    keep_latents(lm)
    mark_alibi(lm)
    mark_scaled_experts(lm)
    tabulate_query_scales(lm.get_decoder(), positions)


def _named_tensors(lm: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = (lm.named_parameters(remove_duplicate=False), lm.named_buffers(remove_duplicate=False))
    return dict(itertools.chain(*named))
