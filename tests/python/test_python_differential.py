"""A few seeds of `differential.py`, whose command line runs more."""

from differential import find_mismatches

SEED_COUNT = 5


def test_generated_files_are_green_exactly_when_their_own_command_passes(project):
    mismatches, failing_count = find_mismatches(project, range(SEED_COUNT))
    assert mismatches == []
    assert 0 < failing_count < SEED_COUNT
