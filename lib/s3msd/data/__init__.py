"""Read tables and images into posts, remove duplicates, and assign splits."""
