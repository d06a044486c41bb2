"""Metrics, prediction files, attention maps, the human study and visualization."""
