"""The same program as a plan has, for a small copy of its model."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vllm_qaic.checkpoints.checkpoint import Checkpoint, describe_config
from vllm_qaic.checkpoints.random_checkpoint import SensitiveCheckpoint
from vllm_qaic.config import QaicConfig
from vllm_qaic.graph.passes.base import Pass
from vllm_qaic.graph.passes.blocked_attention import BlockedAttention
from vllm_qaic.graph.passes.hidden_states import HiddenStates
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.passes.subfunctions import Subfunctions
from vllm_qaic.graph.spec import ProgramSpec, Spec
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.models.measure import measure
from vllm_qaic.models.small_copy import small_copy
from vllm_qaic.planner.records import Plan, ProgramPlan
from vllm_qaic.program.build import Build
from vllm_qaic.program.programs import model_config_of
from vllm_qaic.store import JSON, Store

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.config import VllmConfig

# The reference computes each of these tokens on the host. It is past Llama 4's window.
_MOST_TOKENS = 9000
# A copy's compile that takes longer has hung, unless the user has set a limit.
_COMPILE_SECONDS = 3600


class Copy(NamedTuple):
    """A small copy of a model, with random weights, and its program."""

    checkpoint: Checkpoint
    program: ProgramPlan
    # Whether its engine could not do without slices of the state.
    needs_slices: bool = False

    @property
    def layers(self) -> int:
        """How many layers it has."""
        return self.checkpoint.config.get_text_config().num_hidden_layers

    def build(self, store: Store, spec: Spec | None = None) -> Build:
        """The build of its program, or of another one."""
        program = self.program
        return Build(self.checkpoint, program.model, spec or program.spec, store, "a small copy")


def can_copy(program: ProgramPlan) -> bool:
    """Whether the program is yet to be compiled, and runs on token ids alone."""
    takes_more = program.model.head or program.model.takes_speech or program.spec.task == "encode"
    return not (program.precompiled or takes_more)


def original_of(vllm_config: "VllmConfig", role: str) -> JSON:
    """All that a copy takes from its model, for a key."""
    return describe_config(model_config_of(vllm_config, role).hf_config)


def copy_of(vllm_config: "VllmConfig", plan: Plan, role: str, least_layers: int = 1) -> Copy:
    """The copy for one of a plan's programs."""
    program = plan.programs[role]
    spec = program.spec
    # A subfunction that only one layer calls would show little.
    least_layers = max(
        least_layers, program.config.compiler.stages, 1 + bool(spec.find(Subfunctions))
    )
    small = small_copy(model_config_of(vllm_config, role).hf_config, spec.task, least_layers)
    model = measure(small, spec.task)
    if isinstance(spec, ProgramSpec):
        passes = (_adapted(own, spec, model, small) for own in spec.passes)
        vocabulary = min(spec.input_vocab, model.size.vocab_size)
        spec = dataclasses.replace(spec, input_vocab=vocabulary).with_passes(*passes)
    program = dataclasses.replace(program, config=_settings(program.config), model=model, spec=spec)
    return Copy(SensitiveCheckpoint(Path(), (), small), program)


def tried_length(spec: ProgramSpec) -> int:
    """How many tokens take a sequence past its first chunks, its rings' end and a block's edge."""
    rings = spec.find(Rings)
    blocks = spec.find(BlockedAttention)
    edges = (rings.length if rings else 0, spec.ctx_len // blocks.key_blocks if blocks else 0)
    return min(spec.ctx_len, _MOST_TOKENS, max(spec.chunk, *edges) + spec.chunk + 3)


def _adapted(own: Pass, spec: ProgramSpec, model: ModelInfo, small: "PreTrainedConfig") -> Pass:
    """The pass, with the copy's sizes in place of the model's."""
    vocabulary = model.size.vocab_size
    match own:
        case Rings():
            layers = sum(layer.window == own.window for layer in model.attention_layers)
            return dataclasses.replace(own, layers=layers)
        case HiddenStates():
            last = small.get_text_config().num_hidden_layers - 1
            return dataclasses.replace(own, layers=tuple(min(at, last) for at in own.layers))
        case DeviceSampler():
            top_k = min(own.max_top_k, vocabulary)
            return dataclasses.replace(own, vocab_size=vocabulary, max_top_k=top_k)
        case Pages():
            # The trial gives each slot its own blocks.
            needed = 1 + spec.slots * -(-tried_length(spec) // own.block_size)
            return dataclasses.replace(own, blocks=max(own.blocks, needed))
    return own


def _settings(config: QaicConfig) -> QaicConfig:
    """Without the user's files, which name the nodes of the whole model."""
    if "compile_timeout_s" not in config.explicit:
        config = config.updated(compile_timeout_s=_COMPILE_SECONDS)
    return config.updated(
        node_precision_info=False if config.compiler.node_precision_info is False else None,
        main_float32_list=None,
        mdp_load_partition_config=None,
    )
