"""Scheduling and fault attribution. This package has no clock, thread, lock or file."""
