"""Classification of process exits and checker output, independent of any test framework."""
