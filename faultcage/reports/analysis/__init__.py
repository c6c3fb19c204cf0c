"""Data derived from runs: comparisons, history, matrices and timelines."""
