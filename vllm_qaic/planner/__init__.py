"""Decides which programs an engine needs, and builds them."""
