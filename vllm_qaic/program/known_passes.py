"""Every pass that a program.json may name."""

from typing import Any

import msgspec

from vllm_qaic.features.refine.graph import Refine
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.base import Pass
from vllm_qaic.graph.passes.blocked_attention import BlockedAttention
from vllm_qaic.graph.passes.expert_lanes import ExpertLanes
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.float32 import Float32Residuals, Float32Routing
from vllm_qaic.graph.passes.four_bit import FourBitWeights
from vllm_qaic.graph.passes.grouped_attention import GroupedAttention
from vllm_qaic.graph.passes.hidden_states import HiddenStates
from vllm_qaic.graph.passes.kv_heads import KVCopies
from vllm_qaic.graph.passes.lengths import ContextLengths, SeveralLogits
from vllm_qaic.graph.passes.mixed_batches import MixedBatches
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.passes.pooling import Pool
from vllm_qaic.graph.passes.prompt_embeds import PromptEmbeddings
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.passes.subfunctions import Subfunctions
from vllm_qaic.graph.passes.traced_inputs import TracedInputs
from vllm_qaic.graph.passes.uncommitted_drafts import UncommittedDrafts

PASSES: tuple[type[Pass], ...] = (
    Adapters,
    BlockedAttention,
    ContextLengths,
    DeviceSampler,
    ExpertForms,
    ExpertLanes,
    Float32Residuals,
    Float32Routing,
    FourBitWeights,
    GroupedAttention,
    HiddenStates,
    KVCopies,
    MixedBatches,
    Pages,
    Pool,
    PromptEmbeddings,
    Refine,
    Rings,
    SeveralLogits,
    Subfunctions,
    TracedInputs,
    UncommittedDrafts,
)


def pass_from_json(saved: dict[str, Any]) -> Pass:
    """Read what `Pass.to_json` gave, of any revision: the program is compiled already."""
    return msgspec.convert(saved, {kind.__name__: kind for kind in PASSES}[saved["name"]])
