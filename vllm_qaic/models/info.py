"""What the planner knows of a model. `measure.py` works it out, once, from the model's config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_qaic.graph.passes.hidden_states import HiddenStates
from vllm_qaic.graph.passes.prompt_embeds import PromptEmbeddings
from vllm_qaic.graph.stored_weights import FourBitLayout
from vllm_qaic.models.record import ModelRecord

# The input and output width of each of some linear modules, by name.
Linears = Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class ModelSize:
    """The dimensions and weight counts of a model, for planning its memory."""

    # Only the layers with attention.
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    # Elements, as the graph holds them: a tied head is a second copy of the embedding table.
    matmul_weights: int
    other_weights: int
    # Elements that each sequence keeps whatever its length: recurrent state, or an encoder's KV.
    state_per_slot: int = 0
    # The width of a value, if it is not `head_size`.
    value_size: int = 0
    # With latent attention, the one KV head is the latent and its RoPE part, `head_size` in all.
    # The latent serves as the value too.
    latent_size: int = 0
    # The experts' part of the matmul weights, how many a layer has, and how many a token chooses.
    expert_weights: int = 0
    experts: int = 0
    chosen_experts: int = 0
    # If layers differ: the elements of KV cache that a token takes in each. One that shares
    # another's has 0. `kv_heads` and `head_size` are then the largest.
    kv_by_layer: tuple[int, ...] = ()

    @property
    def kv_per_token(self) -> int:
        """The elements of KV cache that one token takes, over all layers."""
        if self.kv_by_layer:
            return sum(self.kv_by_layer)
        values = 0 if self.latent_size else self.value_size or self.head_size
        return self.layers * self.kv_heads * (self.head_size + values)

    def numbers(self) -> dict[str, int]:
        """The fields that are one number each, by which a compiled program is told from another."""
        return {name: value for name, value in vars(self).items() if isinstance(value, int)}


class AttentionLayerInfo(NamedTuple):
    """One layer with attention."""

    # The most positions that a token sees, or 0 for all of them.
    window: int
    # The elements of KV cache that a token takes. 0 if it shares another layer's.
    kv_width: int


class ModelWork(NamedTuple):
    """A model's multiply-adds for one token. Only matmuls and attention count."""

    # For each token. A large run applies every expert, and so computes more than is needed.
    needed: int
    computed: int
    # For each token that gets logits.
    head: int
    # For each position that a token attends to in one layer.
    per_position: int
    # How many layers have each window. 0 is for those with none.
    windows: tuple[tuple[int, int], ...]
    is_causal: bool = True
    # The part of `computed` that is the experts'.
    experts: int = 0
    expert_layers: int = 0

    @classmethod
    def dense(cls, size: ModelSize) -> "ModelWork":
        """Count them for a decoder with no experts and no sliding windows."""
        head = size.vocab_size * size.hidden_size
        body = size.matmul_weights - head
        return cls(body, body, head, 2 * size.heads * size.head_size, ((0, size.layers),))


class StoredWeights(NamedTuple):
    """How the checkpoint holds its weights. Counts are in elements."""

    is_quantised: bool = False
    # By the config. The files may say otherwise.
    is_float32: bool = False
    # Those that can stay 4-bit.
    four_bit: tuple[FourBitLayout, ...] = ()
    # With a tied weight counted once.
    distinct: int = 0
    # The largest tensor: of all, of those in the layers, and with a bank of experts counted twice.
    largest: int = 0
    largest_in_layers: int = 0
    largest_stacked: int = 0


class MRope(NamedTuple):
    """How a decoder with M-RoPE numbers the tokens of images and videos."""

    # How many patches along a side become one token.
    merge: int
    # How many positions a second of video takes. 0: each step in time takes one.
    per_second: float
    # How many positions the model was trained on. Its RoPE tables hold at least those.
    positions: int


class EncoderInfo(NamedTuple):
    """A model's encoder of images or speech."""

    is_speech: bool = False
    # If it takes pieces of one size, such as tiles: a piece's shape, and the tokens that it makes.
    piece: tuple[int, ...] = ()
    tokens_per_piece: int = 0
    # How many patches along a side become one token.
    merge: int = 1
    mrope: MRope | None = None
    # The most tokens of an image that attend to one another, and so must be in one run.
    joined_tokens: int = 0
    # Whether vLLM takes vectors that another engine has made.
    takes_embeddings: bool = False


class BlockInfo(NamedTuple):
    """What a head that drafts a whole block in one run takes."""

    # The tokens of a block: the anchor, and then masks. Its last `drafts` each give a draft.
    width: int
    drafts: int
    mask_token_id: int


class HeadInfo(NamedTuple):
    """A draft head."""

    # The target's states that it reads, and its own from which it makes its next draft.
    reads: HiddenStates
    gives: HiddenStates | None
    logits_width: int
    block: BlockInfo | None = None


@dataclass(frozen=True)
class ModelInfo:
    """One model, for one task."""

    # transformers' name for its architecture. It is for messages, and no rule reads it.
    family: str
    size: ModelSize
    work: ModelWork
    attention_layers: tuple[AttentionLayerInfo, ...] = ()
    # With or without attention beside the recurrence.
    recurrent_layers: int = 0
    # Whether it is certain that the model's code gives the windows to just those layers.
    has_known_windows: bool = True
    # Whether it runs one layer in several places.
    reuses_layers: bool = False
    # Whether its residual stream is known to outgrow fp16.
    overflows: bool = False
    # Whether it is a dense, causal decoder whose graph with a KV cache is tested.
    can_pool_in_chunks: bool = False
    # Whether it has experts, of which each token chooses a known number of different ones.
    fits_lanes: bool = False
    # Whether each head's queries, keys and values are its own, from their projections on.
    splits_by_head: bool = False
    # The longest context that it can encode, if there is a limit.
    position_limit: int | None = None
    # The modules that are one matmul by MXFP6 weights, and those that an adapter may change.
    linears: Linears = field(default_factory=dict)
    projections: Linears = field(default_factory=dict)
    stored: StoredWeights = StoredWeights()
    # Its inputs for each token beside the id and the position, with their widths.
    token_inputs: tuple[tuple[str, int], ...] = ()
    # The pass by which it takes prompt embeddings, if it can and has no input for images.
    prompt_embeds: PromptEmbeddings | None = None
    encoder: EncoderInfo | None = None
    head: HeadInfo | None = None
    record: ModelRecord | None = None

    @classmethod
    def dense(cls, family: str, size: ModelSize) -> "ModelInfo":
        """A decoder with these sizes, and with plain attention and an MLP in every layer."""
        layer = AttentionLayerInfo(0, size.kv_per_token // size.layers)
        return cls(family, size, ModelWork.dense(size), (layer,) * size.layers)

    @property
    def ring_window(self) -> int:
        """The window of the layers that could keep their KV in rings, or 0."""
        windows = (layer.window for layer in self.attention_layers if layer.window)
        # A head's cache is copied with its target's, whose rings it knows nothing of.
        return next(windows, 0) if self.has_known_windows and not self.head else 0

    @property
    def takes_speech(self) -> bool:
        """Whether it is an encoder-decoder model, as Whisper is."""
        return bool(self.encoder and self.encoder.is_speech)
