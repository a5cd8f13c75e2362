"""Whether a program fits its device, worked out before anything is exported."""

import math
import sys
from dataclasses import dataclass, replace

from vllm_qaic.config.corrections import with_correction
from vllm_qaic.cost.device import Footprint
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph.passes.four_bit import FourBitWeights
from vllm_qaic.models.info import ModelInfo, ModelSize

# The rest is left for activations, buffers and the program's code.
USABLE_SHARE = 0.9
_CONTEXT_STEP = 128
# The scores of one layer are held as they are, masked, and after the softmax.
_COPIES_OF_SCORES = 3


def gib(size: float) -> str:
    """Format a number of bytes for a message, as "1.50 GiB"."""
    return f"{size / 2**30:.2f} GiB"


def four_bit_saving(model: ModelInfo, footprint: Footprint, kept: FourBitWeights | None) -> int:
    """The bytes that a device saves by keeping a checkpoint's 4-bit weights as they are."""
    return int(
        sum(
            layout.elements * footprint.matmul_weight - layout.size(footprint.other_weight)
            for layout in model.stored.four_bit
            if kept and (kept.banks or not layout.experts)
        )
    )


@dataclass(frozen=True)
class MemoryPlan:
    """The bytes that a model's weights and state take on a device, and the bytes that it has."""

    weights: int
    kv_per_token: float
    capacity: int
    # The weights that every run reads in full. Of an embedding table it reads a few rows.
    matmul_weights: int
    # A hybrid's recurrent state.
    state_per_slot: int = 0
    # For pooling, which attends over a whole text at once: the scores of two of its tokens.
    scores_per_pair: float = 0
    # The part of `kv_per_token` that lies in rings, which hold at most `ring_length` tokens.
    ring_per_token: float = 0
    ring_length: int = 0
    # With paged KV the sequences share a pool, whose size is chosen last.
    is_paged: bool = False
    pool_bytes: int = 0
    # The part of `weights` that is a second copy of the experts.
    expert_copy: int = 0

    @classmethod
    def of(cls, size: ModelSize, footprint: Footprint, total: int) -> "MemoryPlan":
        """Convert a model's element counts to bytes, for a device with `total` bytes in all."""
        matmul = math.ceil(size.matmul_weights * footprint.matmul_weight)
        weights = matmul + math.ceil(size.other_weights * footprint.other_weight)
        kv = size.kv_per_token * footprint.kv
        state = size.state_per_slot * footprint.other_weight
        scores = _COPIES_OF_SCORES * size.heads * footprint.other_weight
        return cls(weights, kv, int(total * USABLE_SHARE), matmul, math.ceil(state), scores)

    def with_weights(self, more: float) -> "MemoryPlan":
        """A copy with `more` bytes of weights, such as those of LoRA adapters."""
        return replace(self, weights=self.weights + math.ceil(more))

    def with_kv_times(self, factor: float) -> "MemoryPlan":
        """A copy whose KV cache is `factor` times as wide."""
        rings = self.ring_per_token * factor
        return replace(self, kv_per_token=self.kv_per_token * factor, ring_per_token=rings)

    def kv(self, ctx_len: int, slots: int) -> int:
        """The bytes of KV cache and other state for `slots` sequences of `ctx_len` tokens."""
        spared = self.ring_per_token * max(0, ctx_len - self.ring_length)
        return math.ceil((self.kv_per_token * ctx_len - spared + self.state_per_slot) * slots)

    def device_kv(self, ctx_len: int, slots: int) -> int:
        """The bytes of state that a program with this context and these slots holds."""
        return self.pool_bytes or self.kv(ctx_len, 1 if self.is_paged else slots)

    @property
    def pool_tokens(self) -> int:
        """The most tokens that a pool could hold. 0 without paged KV."""
        return int(self._free / self.kv_per_token) if self.is_paged else 0

    def fits(self, ctx_len: int, slots: int) -> bool:
        """Whether the weights and that many sequences' state fit the device."""
        return self.weights + self.device_kv(ctx_len, slots) <= self.capacity

    def largest_context(self, slots: int) -> int:
        """The longest context that fits with so many slots, rounded down. 0 if none does."""
        slots = 1 if self.is_paged else slots
        room = self._free / slots - self.state_per_slot
        if not self.kv_per_token:
            # With no attention, a longer context takes no more memory.
            return sys.maxsize if room >= 0 else 0
        tokens = int(room / self.kv_per_token)
        if self.ring_per_token and tokens >= self.ring_length:
            room -= self.ring_per_token * self.ring_length
            growth = self.kv_per_token - self.ring_per_token
            # If every layer has a ring, memory sets no limit.
            tokens = int(room / growth) if growth else sys.maxsize
        return max(0, tokens) // _CONTEXT_STEP * _CONTEXT_STEP

    def largest_batch(self, ctx_len: int) -> int:
        """The most slots that fit with this context."""
        return self._free // self.kv(ctx_len, 1)

    def longest_text(self) -> int:
        """The most tokens whose attention scores fit, for a pooling model."""
        return math.isqrt(int(self._free / self.scores_per_pair))

    def require_for_pooling(self, ctx_len: int, rows: int) -> None:
        """Raise a TextDoesNotFitError unless a text of `ctx_len` tokens fits."""
        if ctx_len > self.longest_text():
            raise TextDoesNotFitError(self, ctx_len, rows)

    def require(self, ctx_len: int, slots: int) -> None:
        """Raise a DoesNotFitError unless this context and number of slots fit."""
        if not self.fits(ctx_len, slots):
            fixes = self._fixes(ctx_len, slots)
            error = DoesNotFitError(self, ctx_len, slots)
            raise with_correction(error, **fixes[0]) if fixes else error

    def refusal(self, ctx_len: int, slots: int) -> str:
        """The message for settings that do not fit, with the nearest ones that would."""
        fixes = [
            " with ".join(f"{name}={value}" for name, value in fix.items())
            for fix in self._fixes(ctx_len, slots)
        ]
        advice = f"Set {' or '.join(fixes)}." if fixes else "The weights alone leave no room."
        return (
            f"max_model_len={ctx_len} with max_num_seqs={slots} does not fit: the weights take "
            f"{gib(self.weights)} and the KV cache {gib(self.device_kv(ctx_len, slots))}, of "
            f"{gib(self.capacity)} usable. {advice} "
            'More chips also help, as do quantization="mxfp6" and kv_cache_dtype="mxint8".'
        )

    def _fixes(self, ctx_len: int, slots: int) -> list[dict[str, int]]:
        """The nearest engine arguments that fit."""
        fixes = []
        if context := self.largest_context(slots):
            fixes.append({"max_model_len": context})
        if batch := self.largest_batch(ctx_len):
            fixes.append({"max_num_seqs": batch})
        if not fixes and (alone := min(ctx_len, self.largest_context(1))):
            fixes.append({"max_model_len": alone, "max_num_seqs": 1})
        return fixes

    @property
    def _free(self) -> int:
        return max(0, self.capacity - self.weights)


class DoesNotFitError(ConfigError):
    """The weights and the KV cache need more memory than the device has."""

    # Whether it is the draft that does not fit, in the memory that its target leaves.
    is_draft = False

    def __init__(self, memory: MemoryPlan, ctx_len: int, slots: int) -> None:
        super().__init__(memory, ctx_len, slots)
        self.memory = memory
        self.ctx_len = ctx_len
        self.slots = slots

    def __str__(self) -> str:
        whose = "For the draft model, " if self.is_draft else ""
        return whose + self.memory.refusal(self.ctx_len, self.slots)


class TextDoesNotFitError(DoesNotFitError):
    """A pooling model's weights and attention scores need more memory than the device has."""

    def __str__(self) -> str:
        memory = self.memory
        return (
            f"max_model_len={self.ctx_len} does not fit: the weights take {gib(memory.weights)} "
            f"and attention {gib(memory.scores_per_pair * self.ctx_len**2)}, of "
            f"{gib(memory.capacity)} usable. Lower max_model_len."
        )
