"""Terminal output: progress, summaries and logs."""
