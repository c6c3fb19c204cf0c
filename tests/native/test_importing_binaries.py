"""The entries that the importers create for test binaries."""

import shutil
import subprocess

import pytest
from binaries import build_binary, install_binary

from faultcage.lists.parser import parse_list


@pytest.fixture
def project(project, tmp_path_factory):
    install_binary(project, build_binary(tmp_path_factory, "googletest_cases", "-lgtest"), "bin/g")
    install_binary(
        project, build_binary(tmp_path_factory, "catch2_cases", "-lCatch2Main -lCatch2", "-lCatch2WithMain"), "bin/c"
    )
    return project


def iterate_case_names(project, binary):
    listing = subprocess.run([binary, "--gtest_list_tests"], cwd=project.path, capture_output=True, text=True).stdout
    suite = ""
    for line in (line.partition("  #")[0] for line in listing.splitlines()):
        if line.startswith(" "):
            yield suite + line.strip()
        else:
            suite = line


@pytest.mark.skipif(not shutil.which("ctest"), reason="needs ctest")
def test_ctest_import_creates_entries_for_test_binaries(project):
    install_binary(project, project.path / "bin/g", "bin/some")
    googletest, catch2, partial = (project.path / "bin" / name for name in ("g", "c", "some"))
    # As gtest_discover_tests and catch_discover_tests write them.
    discovered = """
        add_test([=[{0}]=] {1} [=[--gtest_filter={0}]=] --gtest_also_run_disabled_tests)
        set_tests_properties([=[{0}]=] PROPERTIES SKIP_REGULAR_EXPRESSION [=[\\[  SKIPPED \\]]=] TIMEOUT 3 LABELS quick)
        """
    text = "".join(
        discovered.format(name, googletest)
        for name in iterate_case_names(project, "bin/g")
        if not name.startswith("Odd")
    )
    text += f"""
        set_tests_properties(Slow.A PROPERTIES TIMEOUT 60)
        set_tests_properties(Bad.Hang PROPERTIES DISABLED ON)
        add_test(again {googletest} --gtest_filter=Ty*)
        add_test(part {partial} --gtest_filter=Gemm.Ok)
        add_test(renamed {partial} --gtest_filter=Gemm.Gone)
        add_test(judged {partial})
        set_tests_properties(judged PROPERTIES PASS_REGULAR_EXPRESSION PASSED)
        add_test(wrong {catch2} [=[add\\, wrong \\[f16\\]]=] "" "--out a.xml")
        set_tests_properties(wrong PROPERTIES SKIP_RETURN_CODE 4 LABELS "blas;nightly")
        """
    project.write_file("build/CTestTestfile.cmake", text)
    finished = project.run_command("import", "ctest", "build", env={"GTEST_FILTER": "-Odd.*"})
    entries = {e.options.name or e.target: e for e in parse_list(finished.out, "list", project.path)}
    assert {name: (e.kind, e.state, e.options.timeout, e.options.labels) for name, e in entries.items()} == {
        "bin/g": ("googletest", "active", 3, ("quick",)),
        "bin/g::Slow.A": ("googletest", "active", 60, ("quick",)),
        "bin/g::Bad.Hang": ("googletest", "known_fault", 3, ("quick",)),
        "bin/some::Gemm.Ok": ("googletest", "active", None, ()),
        "bin/some::Gemm.Gone": ("googletest", "active", None, ()),
        "bin/c::add, wrong [f16]": ("catch2", "active", None, ("nightly",)),
        "again": ("googletest", "active", None, ()),
        "judged": ("shell", "active", None, ()),
    }
    assert entries["again"].options.args == ("--gtest_filter=Ty*",)
    assert "import again when cases are added: bin/some, bin/c" in finished.err
    assert not (project.path / "build/ran").exists()


def test_bazel_import_finds_binaries_and_provides_the_test_environment(project):
    project.write_file("MODULE.bazel", "")
    project.write_file("t/data.txt", "")
    project.write_file(
        "t/clean.sh", '#!/bin/sh\ntest -d "$TEST_TMPDIR" && test -f "$TEST_SRCDIR/$TEST_WORKSPACE/t/data.txt"'
    )
    (project.path / "bazel-bin").mkdir()
    install_binary(project, project.path / "bin/g", "bazel-bin/t/g")
    project.write_file(
        "t/BUILD",
        """
        cc_test(name = "g", srcs = ["g.cc"], args = ["--gtest_filter=Ty*"], tags = ["gpu"], flaky = True,
                copts = ["-O"])
        cc_test(name = "unbuilt", srcs = ["u.cc"], deps = ["@googletest//:gtest_main"])
        sh_test(name = "clean", srcs = ["clean.sh"], shard_count = 2)
        """,
    )
    imported = project.run_command("import", "bazel", "t")
    assert "flaky is not honoured: g" in imported.err and "copts" not in imported.err
    assert "shard_count is not honoured for a command, which runs whole: clean" in imported.err
    typed_outcomes = {f"bazel-bin/t/g::Ty/{number}.Axpy": "pass" for number in (0, 1)}
    assert project.run_list(imported.out).outcomes == typed_outcomes | {"bazel-bin/t/unbuilt": "error", "clean": "pass"}
    assert project.run_list(imported.out, "-m", "gpu").outcomes == typed_outcomes | {"bazel-bin/t/unbuilt": "error"}


def test_run_under_bazel_applies_its_filter_and_writes_its_xml(project):
    env = {"TESTBRIDGE_TEST_ONLY": "Gemm.Ok:quick/*:add, wrong*-*/1", "XML_OUTPUT_FILE": str(project.path / "test.xml")}
    finished = project.run_command("bin/*", env=env)
    assert finished.outcomes == {
        "bin/c::add, wrong [f16]": "fail",
        "bin/g::Gemm.Ok": "pass",
        "bin/g::quick/P.Size/0": "pass",
        "bin/g::quick/P.Size/2": "fail",
    }
    assert 'tests="4" failures="2"' in (project.path / "test.xml").read_text()


def test_case_is_missing_only_when_no_binary_of_the_glob_has_it(project):
    finished = project.run_list("bin/*::Gemm.Ok\nbin/*::add ok\n##bin/*::Bad.Hang")
    assert finished.outcomes == {"bin/g::Gemm.Ok": "pass", "bin/c::add ok": "pass", "bin/g::Bad.Hang": "known_fault"}
