"""Helpers for text, files, errors and secrets, which depend on no other package."""
