site_name: vllm-qaic
site_description: A vLLM plugin for Qualcomm Cloud AI 100 cards, with a simulator
theme:
  name: mkdocs

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Getting started: index.md
      - Serving on a card: card.md
      - Coming from the vendor's plugin: migrating.md
      - Glossary: glossary.md
  - Guides:
      - Sizing a deployment: sizing.md
      - Serving: serving.md
      - Accuracy: accuracy.md
      - Images and speech: multimodal.md
      - LoRA: lora.md
      - Speculative decoding: speculation.md
      - Beyond one engine: scaling.md
      - Containers and Kubernetes: deployment.md
      - Testing: testing.md
  - Reference:
      - Configuration: configuration.md
      - The vllm-qaic command: command.md
      - Models: models.md
      - Checkpoints: checkpoints.md
      - Combinations: combinations.md
      - Limits: limits.md
      - Assumptions about a card: assumptions.md
      - vLLM releases: compatibility.md
      - Performance: performance.md
  - Graphs for the card:
      - Experts: graphs/experts.md
      - Sliding windows: graphs/sliding-windows.md
      - Attention: graphs/attention.md
      - Weights: graphs/weights.md
      - Subfunctions: graphs/subfunctions.md
      - Paged KV: graphs/paged-kv.md
      - Mixed batches: graphs/mixed-batches.md
  - Design:
      - Architecture: architecture.md
      - A request through the code: request.md
      - The simulator: simulator.md
      - Sampling: sampling.md
      - Patches: patches.md
