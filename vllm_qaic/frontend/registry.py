"""Tell vLLM of architectures that it has no model class for.

It asks its own classes what a model can do, though the plugin never builds them.
"""

from vllm import ModelRegistry

# Architectures that vLLM lacks, each with one that it has and that can do the same.
_ALIKE = {
    "DebertaV2Model": "BertModel",
    "DebertaV2ForMaskedLM": "BertModel",
    "DebertaV2ForSequenceClassification": "BertForSequenceClassification",
    "DebertaV2ForTokenClassification": "BertForTokenClassification",
    "MPNetModel": "BertModel",
    "MPNetForMaskedLM": "BertModel",
    "MPNetForSequenceClassification": "BertForSequenceClassification",
    "XLMRobertaForMaskedLM": "RobertaForMaskedLM",
    # Some releases have dropped these.
    "BambaForCausalLM": "Zamba2ForCausalLM",
    "MptForCausalLM": "BloomForCausalLM",
    "MPTForCausalLM": "BloomForCausalLM",
    "MambaForCausalLM": "Mamba2ForCausalLM",
    "FalconMambaForCausalLM": "Mamba2ForCausalLM",
    "JambaForCausalLM": "Zamba2ForCausalLM",
}


def register_architectures() -> None:
    """Register each missing architecture as an alias of a similar one."""
    for name, alike in _ALIKE.items():
        ModelRegistry.models.setdefault(name, ModelRegistry.models[alike])
