"""File formats, each read as JSON Lines."""
