"""Runs that are distributed over the nodes of a Ray cluster. Ray only reserves devices and transports messages."""
