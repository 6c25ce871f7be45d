"""Searches for what a model hides."""
