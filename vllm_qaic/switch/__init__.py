"""One address for several models, of which one is loaded at a time."""
