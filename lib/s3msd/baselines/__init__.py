"""The multi-view, retrieval and caption-only baselines."""
