"""The temporary directory that each test gets in TEST_TMPDIR."""

import os


def test_each_test_gets_an_empty_temporary_directory_that_is_removed(project):
    project.write_file("precious/file", "keep me")
    project.write_file("outer/bazels", "")
    check_command = 'echo "$TEST_TMPDIR" >>seen && test -d "$TEST_TMPDIR" && test -z "$(ls -A "$TEST_TMPDIR")"'
    modifying_commands = [
        'mkdir -p "$TEST_TMPDIR/a/b" && touch "$TEST_TMPDIR/a/b/c" && chmod 0 "$TEST_TMPDIR/a"',
        'ln -s "$PWD/precious" "$TEST_TMPDIR/link"',
        'rmdir "$TEST_TMPDIR" && ln -s "$PWD/precious" "$TEST_TMPDIR"',
        'rmdir "$TEST_TMPDIR"',
        "true",
    ]
    project.write_file(
        "test_forked.py",
        """
        import os, pathlib, unittest
        directory = pathlib.Path(os.environ["TEST_TMPDIR"])
        (directory / "from-import").touch()

        class T(unittest.TestCase):
            def test_a(self):
                self.assertEqual(os.listdir(directory), ["from-import"])
                (directory / "own").touch()

            test_b = test_a
        """,
    )
    lines = [f"t{index} $ {check_command} && {command}" for index, command in enumerate(modifying_commands)]
    finished = project.run_list(
        "\n".join(["test_forked.py", *lines]),
        "-j1",
        "--isolation=process",
        env={"TEST_TMPDIR": str(project.path / "outer")},
    )
    assert list(finished.outcomes.values()) == ["pass"] * 7
    assert all(path.startswith(f"{project.path}/outer/") for path in project.read_lines("seen"))
    assert os.listdir(project.path / "outer") == ["bazels"]
    assert project.read_lines("precious/file") == ["keep me"]


def test_temporary_directory_is_removed_when_the_supervisor_is_killed(project):
    project.run_list('killer $ echo "$TEST_TMPDIR" >seen; kill -KILL $PPID')
    assert not os.path.exists(os.path.dirname(project.read_lines("seen")[0]))
