# vllm-qaic serve examples/rag.yaml
resident: [chat, embed, rerank]
models:
  chat:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    max_model_len: 2048
  embed:
    model: sentence-transformers/all-MiniLM-L6-v2
  rerank:
    model: cross-encoder/ms-marco-MiniLM-L6-v2
