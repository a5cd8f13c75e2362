"""Build the torch module of a Dense layer."""

import safetensors.torch
import torch

from vllm_qaic.checkpoints.dense import Dense


def build_layer(dense: Dense) -> torch.nn.Sequential:
    """The linear layer with its weights, and its activation."""
    tensors = safetensors.torch.load(dense.weights)
    outputs, inputs = tensors["linear.weight"].shape
    linear = torch.nn.Linear(inputs, outputs, bias="linear.bias" in tensors)
    linear.load_state_dict({k.removeprefix("linear."): v for k, v in tensors.items()})
    return torch.nn.Sequential(linear, getattr(torch.nn, dense.activation)())
