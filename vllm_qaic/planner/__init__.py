"""Decide an engine's programs. `plan.plan` is pure, and nothing here imports vLLM or torch."""
