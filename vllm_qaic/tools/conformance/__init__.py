"""Check a host, and try on a card what the plugin assumes of it."""
