"""A folder with all that an engine needs but the SDK, which `vllm serve` takes as its model."""
