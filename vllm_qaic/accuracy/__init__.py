"""What the card's number formats cost a model, and `mxfp6_refine`, which wins most of it back."""
