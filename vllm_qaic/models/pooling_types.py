"""The pooling families, and the class of transformers that serves each task."""

POOLING_TYPES = frozenset({
    "bert", "roberta", "xlm-roberta", "mpnet", "mistral", "qwen3",
    "modernbert", "deberta-v2", "nomic_bert", "gemma3_text",
})  # fmt: skip
AUTO_CLASSES = {
    "generate": "AutoModelForCausalLM",
    "embed": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
    "token_classify": "AutoModelForTokenClassification",
}
# vLLM's names for models with a head that transformers lacks, which the host applies.
COLBERT_ARCHITECTURES = frozenset({
    "HF_ColBERT", "ColBERTModernBertModel", "ColBERTJinaRobertaModel", "ColBERTLfm2Model",
})  # fmt: skip
COLBERT_PROJECTIONS = ("linear", "colbert_linear")
# How many scores each gives a token.
REWARD_LABELS = {"Qwen2ForRewardModel": 1, "Qwen2ForProcessRewardModel": 2}
