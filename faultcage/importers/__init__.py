"""Importers that create lists from CTest, Bazel and skip lists, and runs from the logs of Torch7 test scripts."""
