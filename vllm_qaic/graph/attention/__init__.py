"""Self-attention: the marker that the export leaves in each layer, and how it is lowered."""
