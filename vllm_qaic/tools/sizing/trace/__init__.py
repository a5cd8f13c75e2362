"""A user's log of requests, as traffic."""
