"""The worker that vLLM drives, and the runner that turns its steps into device runs."""
