"""Find out which layers' MXFP6 weights cost a model most."""

import functools
import re
from collections.abc import Callable, Sequence

import torch
from transformers.pytorch_utils import Conv1D

from vllm_qaic.features.refine.graph import Channels, with_errors
from vllm_qaic.features.refine.oracle import hooked
from vllm_qaic.graph.microscaling import round_mxfp6
from vllm_qaic.graph.weight_file import row_pieces


def layer_of(module: str) -> str:
    """A module's name up to its layer's number. One outside the layers stands for itself."""
    numbered = re.match(r".*?\.\d+(?=\.)", module)
    return numbered[0] if numbered else module


def round_each_layer(
    model: torch.nn.Module,
    modules: Sequence[str],
    channels: Channels,
    run: Callable[[int], torch.Tensor],
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The model's exact result for a text, and its result with only one layer rounded, for each.

    `run` computes so many copies of the text as one batch. Each copy has another layer rounded.
    """
    layers = list(dict.fromkeys(map(layer_of, modules)))

    def add_error(
        name: str, module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
    ) -> torch.Tensor:
        copies = 1 + len(layers)
        row = 1 + layers.index(layer_of(name))
        states = inputs[0].reshape(copies, -1, inputs[0].shape[-1])[row]
        result = output.reshape(copies, -1, output.shape[-1])
        result[row] += _error(module, states, channels.get(name, ()))
        return result.reshape(output.shape)

    hooks = {name: functools.partial(add_error, name) for name in modules}
    with hooked(model, hooks, "Ranking layers"):
        exact, *rounded = run(1 + len(layers))
    return exact, dict(zip(layers, rounded, strict=True))


def _error(module: torch.nn.Module, states: torch.Tensor, channels: Sequence[int]) -> torch.Tensor:
    """What rounding the module's weight adds to its output."""
    weight = module.get_parameter("weight").detach()
    by_column = (weight.T if isinstance(module, Conv1D) else weight).numpy()
    widened = torch.cat([states[:, list(channels)], states], -1)
    errors = []
    for columns in row_pieces(by_column.shape):
        exact = by_column[columns]
        held = round_mxfp6(with_errors(exact.T, channels).T if channels else exact)
        held[:, len(channels) :] -= exact
        errors.append(widened @ torch.from_numpy(held).T)
    return torch.cat(errors, -1)
