"""The passes that turn an exported graph into that of one program. `base.py` says what one is."""
