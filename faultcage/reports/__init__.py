"""Read-only views of a stored run, for people and for other programs."""
