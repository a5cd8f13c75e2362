"""Try a plan on a card with a small copy of its model, before its program first serves."""
