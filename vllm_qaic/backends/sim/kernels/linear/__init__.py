"""Matmuls by constant weights: the operator, and a module for each format of weights."""
