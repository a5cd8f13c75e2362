"""Find and read weight files, in each format that a model may be published in."""
