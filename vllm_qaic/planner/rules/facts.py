"""What the planner's rules decide by."""

from typing import NamedTuple

from transformers import PreTrainedConfig

from vllm_qaic.backends.protocol import Footprint
from vllm_qaic.config import QaicConfig
from vllm_qaic.models.size import ModelSize


class Facts(NamedTuple):
    """All that is known of a decoder's program before its context is chosen."""

    model: PreTrainedConfig
    size: ModelSize
    config: QaicConfig
    # The back end's name, and the bytes of an element on it.
    backend: str
    footprint: Footprint
    slots: int
    # The most tokens that one row of a run can have.
    chunk: int
    drafts: int = 0
    # vLLM's block_size and kv_cache_memory_bytes.
    block_size: int = 16
    kv_cache_bytes: int | None = None
    # Whether a draft model is planned next, in the memory that this program leaves.
    leaves_room: bool = False

    @property
    def chips_a_stage(self) -> int:
        """How many chips share each layer."""
        return max(1, (self.config.num_devices or 1) // self.config.compiler.stages)
