"""Planning: turning options and list entries into the tests of a run."""
