"""The state of a run, derived from its journal records without I/O."""
