"""The door: what the plugin makes of an engine's arguments and requests before any work."""
