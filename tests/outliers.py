"""A tiny model with outlier channels, as real ones have, and MXFP6 applied to the oracle."""

import numpy as np
import torch
from scipy.special import rel_entr

from tests.families import load_oracle, make_checkpoint
from vllm_qaic.graph.microscaling import round_mxfp6

OUTLIERS = [3, 40, 63]


def outlier_checkpoint(folder, dtype=torch.float16):
    """Each norm's output is ten times as large in the channels `OUTLIERS`."""
    model = load_oracle(make_checkpoint(folder / "plain")).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight *= 0.2
            weight[OUTLIERS] *= 10
    model.to(dtype).save_pretrained(folder / "outliers")
    return str(folder / "outliers")


def rounded(folder, channels=None, only=""):
    """The model with MXFP6 weights. In `channels` they keep their values."""
    model = load_oracle(folder).requires_grad_(False)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name.startswith(only):
            weight = torch.from_numpy(round_mxfp6(module.weight.numpy()))
            kept = list(channels[name]) if channels else []
            weight[:, kept] = module.weight[:, kept]
            module.weight.copy_(weight)
    return model


def kl(exact, other):
    """At each position, from logprobs."""
    return rel_entr(np.exp(np.float64(exact)), np.exp(np.float64(other))).sum(-1)
