"""Images and speech on the host: what the encoders take, and what the decoder is given."""
