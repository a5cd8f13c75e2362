"""What the plugin knows of each model family."""
