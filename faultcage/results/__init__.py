"""Storage of results: run directories, the journal, the result table and failure groups."""
