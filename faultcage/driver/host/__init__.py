"""Execution of the dispatcher's commands on one host."""
