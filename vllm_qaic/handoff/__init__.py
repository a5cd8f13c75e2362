"""Disaggregated serving: a prompt's retained state, from the engine that made it to another."""
