"""A failure in a forked process is rerun cold, and is discarded only if the fork is shown to cause it."""

SOURCE = """
    import os, unittest
    LOADED_IN = os.getpid()

    def count(name):
        with open(name, "a") as file:
            file.write(".")
        return os.path.getsize(name)

    class T(unittest.TestCase):
        def test_a(self): {a}
        def test_b(self): {b}
"""


def run_test_bodies(project, first_body, second_body):
    project.write_file("test_f.py", SOURCE.format(a=first_body, b=second_body))
    return project.run_list("test_f.py", "--devices=cpu", "--isolation=process")


def test_file_that_fails_only_when_forked_uses_cold_isolation(project):
    same_process_assertion = "assert os.getpid() == LOADED_IN"
    finished = run_test_bodies(project, same_process_assertion, same_process_assertion)
    assert [(row["outcome"], row["isolation"]) for row in finished.rows.values()] == [("pass", "cold")] * 2
    assert finished.status == 0 and "test_f.py starts cold" in finished.out


def test_reproducible_failure_is_checked_cold_once_per_file(project):
    finished = run_test_bodies(project, "assert not count('runs')", "assert not count('runs')")
    assert [(row["outcome"], row["attempts"]) for row in finished.rows.values()] == [("fail", "1")] * 2
    assert project.read_lines("runs") == ["..."]


def test_flaky_failure_is_not_attributed_to_the_fork(project):
    finished = run_test_bodies(project, "assert count('a') % 2 == 0", "count('b') > 1 or os.abort()")
    assert list(finished.outcomes.values()) == ["fail", "crash"]
