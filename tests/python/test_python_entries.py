"""Which files and tests an entry reaches, and which files are left unimported."""

import pytest

FILE = """
    import os, unittest
    from absl.testing import parameterized
    with open("imported", "a") as log:
        print(os.path.basename(__file__), file=log)
    class T(unittest.TestCase):
        def test_a(self): self.assertNotIn("BAD", os.environ)
        def test_ab(self): self.assertNotIn("BAD", os.environ)
    class U(parameterized.TestCase):
        @parameterized.parameters(1, 2)
        def test_p(self, n): pass
"""
TESTS = ["T::test_a", "T::test_ab", "U::test_p0", "U::test_p1"]


def build_outcomes(file, outcome="pass"):
    return {f"{file}::{test}": outcome for test in TESTS}


def get_imported_files(project):
    return set(project.read_lines("imported"))


def test_commented_files_directories_and_globs_are_never_imported(project):
    for name in ("test_ok", "test_bad", "wip/test_new", "wip/check", "test_x1", "test_x2", "helper", ".old/test_old"):
        project.write_file(f"t/{name}.py", FILE)
    run = project.run_list(
        """
        t
        [timeout=9] t/test_bad.py::T::test_a
        t/wip/check.py
        #./t/test_bad.py  # hangs the card
        #t/wip/
        ##t/test_x*.py
        """
    )
    faults = ["test_bad.py", "test_bad.py::T::test_a", "wip/test_new.py", "wip/check.py", "test_x1.py", "test_x2.py"]
    assert run.outcomes == build_outcomes("t/test_ok.py") | {f"t/{name}": "known_fault" for name in faults}
    assert run.rows["t/test_bad.py"]["reason"] == "hangs the card"
    assert get_imported_files(project) == {"test_ok.py"}


def test_commented_class_or_function_covers_all_its_cases(project):
    project.write_file("test_one.py", FILE)
    project.write_file("test_two.py", "import pytest\n@pytest.mark.parametrize('n', [1, 2])\ndef test_n(n): pass")
    run = project.run_list(
        "test_*.py\n#[env.X=1] test_one.py::T::test_a\n##test_one.py::U::test_p\n#test_two.py::test_n\n#test_one.py::V"
    )
    ran = {name for name, outcome in run.outcomes.items() if outcome != "known_fault"}
    assert ran == {"test_one.py::T::test_ab"}
    assert len(run.rows) == 7
    assert "test_one.py::V matches no test" in run.out + run.err


def test_known_faults_run_on_request_and_hazards_only_by_name(project):
    project.write_file("test_fault.py", FILE)
    project.write_file("test_hazard.py", FILE)
    text = "#test_fault.py\n##test_hazard.py"
    run = project.run_list(text, "--known-faults")
    assert [name for name, row in run.rows.items() if row["attempts"] == "1"] == list(build_outcomes("test_fault.py"))
    assert get_imported_files(project) == {"test_fault.py"}
    run = project.run_list(text, "test_hazard.py::T::test_a")
    assert [(name, row["attempts"]) for name, row in run.rows.items()] == [("test_hazard.py::T::test_a", "1")]


def test_named_known_fault_covers_only_its_variant(project):
    project.write_file("test_one.py", FILE)
    run = project.run_list("test_one.py\n#[name=x64 env.BAD=1] test_one.py")
    assert run.outcomes == build_outcomes("test_one.py") | {"x64": "known_fault"}


def test_commented_id_stays_disabled_when_text_follows_it(project):
    project.write_file("test_w.py", "def test_a(): pass\ndef test_b(): pass")
    done = project.run_list("test_w.py\n#test_w.py::test_a hangs on the second card")
    assert done.outcomes == {"test_w.py::test_a": "known_fault", "test_w.py::test_b": "pass"}


def test_run_is_refused_if_a_hazard_was_renamed(project):
    project.write_file("test_one.py", FILE)
    run = project.run_list("test_one.py\n##test_one.py::T::test_gone")
    assert (run.status, run.rows) == (2, {})


def test_most_specific_entry_gives_the_options_and_only_selected_files_are_imported(project):
    project.write_file("t/test_one.py", FILE)
    project.write_file("t/test_two.py", FILE)
    run = project.run_list("t\n[env.BAD=1] t/test_one.py\nt/test_one.py::T::test_a", "t/test_one.py::T")
    assert run.outcomes == {"t/test_one.py::T::test_a": "pass", "t/test_one.py::T::test_ab": "fail"}
    assert get_imported_files(project) == {"test_one.py"}


def test_missing_test_is_an_error_that_suggests_similar_names(project):
    project.write_file("test_one.py", FILE)
    project.write_file("docs/conf.py", "")
    run = project.run_list("test_one.py::T::test_b\ntest_on.py\ndocs/\nnone_*.py")
    assert list(run.outcomes.values()) == ["error"] * 4
    assert "did you mean T::test_ab" in run.out
    assert "did you mean test_one.py" in run.out


@pytest.mark.parametrize("first_line", ["", "import pytest"])
def test_tests_in_packages_and_unusual_paths_are_run(project, first_line):
    project.write_file("my lib/pkg/__init__.py", "")
    project.write_file("my lib/pkg/common.py", "import unittest\nclass T(unittest.TestCase):\n    def test(self): pass")
    project.write_file("my lib/pkg/test_é.py", f"{first_line}\nfrom .common import T")
    assert project.run_list('[dir="my lib"] my lib/pkg').outcomes == {"my lib/pkg/test_é.py::T::test": "pass"}


def test_missing_python_on_path_is_a_setup_error(project):
    project.write_file("test_one.py", FILE)
    run = project.run_list("test_one.py", env={"PATH": str(project.path)})
    assert run.status == 2
    assert "--python" in run.err
