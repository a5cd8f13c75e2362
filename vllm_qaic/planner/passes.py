"""Turn an exported graph into that of one program, by the passes that its spec asks for."""

import onnx_ir as ir
from transformers import PreTrainedConfig

from vllm_qaic.backends.protocol import EncoderSpec, Spec
from vllm_qaic.features.lora.graph import add_adapters
from vllm_qaic.features.pooling.graph import add_pooling
from vllm_qaic.features.refine.channels import Channels, any_channels
from vllm_qaic.features.refine.graph import refine_matmuls
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.blocked_attention import block_attention
from vllm_qaic.graph.passes.experts import use_sparse_experts
from vllm_qaic.graph.passes.hidden_states import give_hidden_states
from vllm_qaic.graph.passes.kv_heads import replicate_kv_heads
from vllm_qaic.graph.passes.mixed_batches import mix_batches
from vllm_qaic.graph.passes.prompt_embeds import take_embeddings
from vllm_qaic.graph.passes.sampler import add_sampler
from vllm_qaic.graph.passes.uncommitted_drafts import leave_drafts_uncommitted
from vllm_qaic.graph.passes.variants import keep_several_logits, limit_context
from vllm_qaic.graph.state.pages import use_pages
from vllm_qaic.graph.state.rings import use_rings


def apply_passes(
    model: ir.Model, spec: Spec, config: PreTrainedConfig, channels: Channels | None = None
) -> None:
    """Change `model` in place. Each pass reads only its own field of the spec.

    A refined graph that is to be run, and not only measured, needs its `channels`.
    """
    if isinstance(spec, EncoderSpec):
        if spec.pooling:
            add_pooling(model, spec.pooling)
        return
    if width := dict(spec.token_inputs).get(names.IMAGE_EMBEDS):
        take_embeddings(model, width, config.get_text_config().model_type)
    if spec.hidden:
        give_hidden_states(model, spec.hidden)
    if names.IS_DRAFT in dict(spec.token_inputs):
        leave_drafts_uncommitted(model)
    if spec.adapters:
        add_adapters(model, spec.adapters, config)
    if any(shape.num_logits > 1 for shape in spec.shapes):
        keep_several_logits(model)
    if any(shape.context for shape in spec.shapes):
        limit_context(model)
    if spec.sampler:
        add_sampler(model, spec.sampler.max_top_k, spec.sampler.guided, spec.sampler.without_top_k)
    if spec.kv_copies > 1:
        replicate_kv_heads(model, spec.kv_copies)
    if spec.rings:
        use_rings(model, spec.rings)
    if spec.pages:
        use_pages(model, spec.pages, spec.ctx_len)
    if spec.attention_blocks:
        block_attention(model, spec.attention_blocks)
    if spec.mixes:
        mix_batches(model)
    if spec.experts:
        use_sparse_experts(model, spec.experts)
    if spec.refined:
        refine_matmuls(model, channels or any_channels(config))
