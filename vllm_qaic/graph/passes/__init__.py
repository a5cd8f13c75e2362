"""Changes to an exported graph that are made at compile time."""
