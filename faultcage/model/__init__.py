"""The data types that the other packages share: records, outcomes, entries, options and settings."""
