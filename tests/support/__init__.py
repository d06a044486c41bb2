"""Factories, tiny models and mock servers for the tests."""
