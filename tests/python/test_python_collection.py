"""pytest decides what is collected, and its options and plugins keep their meaning in a process for each test."""

import pytest

NEVER = "open('imported', 'w')\ndef test_never(): pass"


def test_directory_entry_has_the_tests_that_pytest_collects(project):
    project.write_file(
        "pytest.ini",
        "[pytest]\nmarkers = slow\n"
        "addopts = --ignore=t/test_option.py -m 'not slow' --doctest-modules --doctest-glob=*.rst",
    )
    project.write_file(
        "t/conftest.py",
        """
        import sys
        collect_ignore = ["test_condition.py"] if sys.platform == "linux" else []
        def pytest_ignore_collect(collection_path): return collection_path.name == "test_hook.py" or None
        """,
    )
    for name in (
        "test_option",
        "test_condition",
        "test_hook",
        "test_commented",
        "test_wip/conftest",
        "test_wip/test_a",
    ):
        project.write_file(f"t/{name}.py", NEVER)
    project.write_file("t/test_slow.py", "import pytest\n@pytest.mark.slow\ndef test_a(): pass\ndef test_b(): pass")
    project.write_file("t/test_all_slow.py", "import pytest\n@pytest.mark.slow\ndef test_a(): pass")
    project.write_file("t/ops.py", 'def test_input():\n    """\n    >>> 1 + 1\n    3\n    """')
    project.write_file("t/guide.rst", ">>> 1 + 1\n2")
    project.write_file("t/broken/conftest.py", "import absent")
    project.write_file("t/own/pytest.ini", "[pytest]\npython_files = check_*.py")
    project.write_file("t/own/check_a.py", "def test_a(): pass")
    run = project.run_list("t\n#t/test_commented.py\n#t/test_wip/\n##t/test_slow.py::test_a", "--devices=cpu")
    assert {name: outcome for name, outcome in run.outcomes.items() if "test_wip" not in name} == {
        "t/broken": "error",
        "t/guide.rst::guide.rst": "pass",
        "t/ops.py::ops.test_input": "fail",
        "t/own/check_a.py::test_a": "pass",
        "t/test_slow.py::test_a": "known_fault",
        "t/test_slow.py::test_b": "pass",
        "t/test_commented.py": "known_fault",
    }
    assert run.outcomes["t/test_wip/test_a.py"] == "known_fault"
    assert not (project.path / "imported").exists()
    assert "partial" not in run.out


def test_run_is_partial_if_the_environment_selects_tests(project):
    project.write_file("test_a.py", "def test_a(): pass\ndef test_b(): assert False")
    run = project.run_list("test_a.py", env={"PYTEST_ADDOPTS": "-k 'not test_b'"})
    assert (run.status, run.outcomes) == (0, {"test_a.py::test_a": "pass"})
    assert "PYTEST_ADDOPTS" in run.out


def test_basetemp_capfd_timeout_plugin_and_nonstrict_xfail_work_in_the_harness(project):
    pytest.importorskip("pytest_timeout")
    project.write_file("pytest.ini", "[pytest]\naddopts = --basetemp=scratch")
    project.write_file(
        "test_a.py",
        """
        import os, time, pytest
        def test_keeps(tmp_path): (tmp_path / "evidence").touch(); assert False
        def test_tidies(tmp_path): pass
        def test_reads(capfd):
            os.write(1, b"first")
            assert capfd.readouterr().out == "first"
            os.write(1, b"second")
        def test_faults(capfd):
            os.write(2, b"Memory access fault by GPU node-1 (Agent handle: 0x1) on address 0x7f00.\\n")
            os.abort()
        @pytest.mark.xfail
        @pytest.mark.timeout(0.2)
        def test_signal(): time.sleep(600)
        @pytest.mark.timeout(0.2, method="thread")
        def test_thread(): time.sleep(600)
        @pytest.mark.xfail
        def test_lenient(): pass
        """,
    )
    run = project.run_list("test_a.py", "-j1", "--devices=cpu")
    assert list(run.outcomes.values()) == ["fail", "pass", "pass", "gpu_fault", "timeout", "timeout", "pass"]
    assert project.read_log("test_a.py::test_reads").count("firstsecond") == 1
    assert "in test_thread" in project.read_log("test_a.py::test_thread")
    assert all(
        any(directory.rglob("evidence")) for directory in [*(project.path / "scratch").iterdir()] or [project.path]
    )


LARGE = """
    import os, threading, pytest
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    def test_helper(): return [1, 2]
    def pytest_generate_tests(metafunc):
        if "made" in metafunc.fixturenames: metafunc.parametrize("made", iter(test_helper()))
    @pytest.fixture(params="xyz")
    def letter(request): return request.param, request.param_index
    class TestIt:
        @pytest.mark.parametrize("n", [pytest.param(0, marks=pytest.mark.skip), *range(1, 30)], ids="é{}".format)
        def test_it(self, n, letter, made, request):
            print(request.node.name, n, *letter, made, len(request.session.items), file=open("ran", "a"), flush=True)
        def test_other(self): pass
"""


def test_collection_is_narrowed_to_one_case_if_the_file_cannot_be_forked(project):
    project.write_file("test_a.py", LARGE)
    ids = ["2-z-\\xe97", "1-y-\\xe929", "1-x-\\xe90"]
    run = project.run_list(
        "\n".join(f"test_a.py::TestIt::test_it[{case_id}]" for case_id in ids), "-j1", "--isolation=process"
    )
    assert list(run.outcomes.values()) == ["pass", "pass", "skip"]
    assert project.read_lines("ran") == [f"test_it[{ids[0]}] 7 z 2 2 1", f"test_it[{ids[1]}] 29 y 1 1 1"]


def test_files_share_a_worker_only_if_their_imports_have_equal_effects(project):
    project.write_file("pytest.ini", "[pytest]")
    project.write_file("pkg/__init__.py", "")
    project.write_file(
        "pkg/conftest.py",
        """
        import os, pytest
        @pytest.fixture(autouse=True)
        def noted(request): print(request.node.fspath.purebasename, os.getpid(), file=open("ran", "a"), flush=True)
        """,
    )
    tests = "def test_1(): assert os.environ.get('X') == {0}\ndef test_2(): pass"
    for name in "ac":
        project.write_file(f"pkg/test_{name}.py", f"import os\n{tests.format(None)}")
    project.write_file("pkg/test_b.py", f"import os\nos.environ['X'] = 'b'\n{tests.format(repr('b'))}")
    assert list(project.run_list("pkg", "-j1").outcomes.values()) == ["pass"] * 6
    pids = dict(map(str.split, project.read_lines("ran")))
    assert len(project.read_lines("ran")) == 6
    assert pids["test_a"] == pids["test_c"] != pids["test_b"]
