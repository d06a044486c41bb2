"""Generate an explanation and an answer for each post."""
