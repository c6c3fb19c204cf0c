"""unittest, absltest and pytest files."""
