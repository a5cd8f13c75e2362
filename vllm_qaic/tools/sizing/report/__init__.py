"""Show a search's answer: in words, in charts, and as one HTML page."""
