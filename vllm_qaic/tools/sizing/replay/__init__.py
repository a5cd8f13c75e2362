"""Send traffic through vLLM's own scheduler, on a clock that jumps by each step's time."""
