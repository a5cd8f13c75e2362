"""Images and speech: the encoder's program, and its inputs to the decoder."""
