"""Slots on the device, and the prefix cache on the host."""
