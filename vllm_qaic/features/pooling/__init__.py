"""From texts of any length to batches, and from a program's output to each text's vector."""
