"""Turns the scheduler's requests into rows, and packs rows into runs of the compiled shapes."""
