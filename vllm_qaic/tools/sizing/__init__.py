"""Whether a model fits a card, how fast it would be there, and with which settings."""
