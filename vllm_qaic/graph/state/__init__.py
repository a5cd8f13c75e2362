"""Connects a traced graph to the state that a device retains between runs."""
