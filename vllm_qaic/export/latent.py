"""Latent attention in its absorbed form, which caches the latent and never expands it.

A head's key is K @ latent, so its score is (query @ K) . latent. Its value is V @ latent, so V can
wait until the latents have been mixed.
"""

import torch

from vllm_qaic.models.size import UP_PROJECTION, has_latent


class UpProjection(torch.nn.Module):
    """The two parts of `kv_b_proj`, by head: `key` [heads, key, latent] and `value`, turned."""

    def __init__(self, weight: torch.Tensor, key_size: int, value_size: int) -> None:
        super().__init__()
        by_head = weight.detach().reshape(-1, key_size + value_size, weight.shape[1])
        self.register_buffer("key", by_head[:, :key_size])
        self.register_buffer("value", by_head[:, key_size:].transpose(1, 2))

    def absorb(self, query: torch.Tensor) -> torch.Tensor:
        """Turn queries [batch, heads, tokens, key + RoPE] into those of width latent + RoPE."""
        size = self.key.shape[1]
        return torch.cat([_by_head(query[..., :size], self.key), query[..., size:]], dim=-1)

    def expand(self, mixed: torch.Tensor) -> torch.Tensor:
        """Turn mixed latents [batch, heads, tokens, latent] into mixed values."""
        return _by_head(mixed, self.value)


def keep_latents(model: torch.nn.Module) -> None:
    """Make each latent attention pass on its RoPE part as the key, and its latent as the value."""
    for module in list(filter(has_latent, model.modules())):
        weight = getattr(module, UP_PROJECTION).weight
        up = UpProjection(weight, module.qk_nope_head_dim, module.v_head_dim)
        setattr(module, UP_PROJECTION, up)
        module.expand_kv = lambda latent, rope: (rope, latent)


def up_projection(attention: torch.nn.Module) -> UpProjection | None:
    """What `keep_latents` has left in an attention module, if anything."""
    up = getattr(attention, UP_PROJECTION, None)
    return up if isinstance(up, UpProjection) else None


def _by_head(states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Multiply each head by its own matrix. All rows share one pass over the weight."""
    batch, heads, tokens, width = states.shape
    product = torch.bmm(states.transpose(0, 1).reshape(heads, -1, width), weight)
    return product.reshape(heads, batch, tokens, weight.shape[2]).transpose(0, 1)
