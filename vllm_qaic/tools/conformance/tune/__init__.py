"""vllm-qaic tune: let a card choose among the programs that could serve an engine."""
