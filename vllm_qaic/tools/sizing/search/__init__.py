"""Search for the settings that meet a target of latency or rate on the fewest cards."""
