"""Test lists: text to entries, and entries to text."""
