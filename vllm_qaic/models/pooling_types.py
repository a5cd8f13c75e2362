"""The pooling families, and the class of transformers that serves each task."""

POOLING_TYPES = frozenset({"bert", "roberta", "xlm-roberta", "mpnet", "mistral", "qwen3"})
AUTO_CLASSES = {
    "generate": "AutoModelForCausalLM",
    "embed": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
}
