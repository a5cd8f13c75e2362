"""Graphs whose matmuls have a leading axis that the compiler deals out to chips and cores."""
