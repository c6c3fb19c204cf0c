"""Suggested edits to test lists, from the results of runs."""
