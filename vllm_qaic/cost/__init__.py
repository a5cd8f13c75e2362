"""The bytes, the arithmetic and the time that a program takes on a card."""
