"""Checks an engine's arguments and each request, before any work is done for them."""
