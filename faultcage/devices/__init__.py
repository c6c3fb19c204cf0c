"""Vendor-independent device selection, locking, kernel log parsing and error signatures."""
