"""Replicate KV heads, so that every chip has one."""

import onnx_ir as ir


def replicate_kv_heads(model: ir.Model, copies: int) -> None:
    """Repeat each KV head `copies` times."""
    raise NotImplementedError
