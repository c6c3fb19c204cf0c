"""Torch7 libraries, under a real `th` or the embedded one."""

TORCH7 = "torch7"
