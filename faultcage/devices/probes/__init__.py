"""Standalone programs that check a device's health. They run as scripts and need only the standard library."""

from __future__ import annotations

import sys
from pathlib import Path


def build_probe_command(script_name: str) -> list[str]:
    """Return the command that runs `script_name` from this directory, without PYTHON* variables or site-packages."""
    return [sys.executable, "-E", "-S", str(Path(__file__).with_name(script_name))]
