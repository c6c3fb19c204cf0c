import pytest

from faultcage.devices.vendors.registry import get_backend_names
from faultcage.importers.bazel import import_bazel
from faultcage.lists.parser import parse_list
from faultcage.model.entries import EntryState
from faultcage.model.options import allows_backend
from faultcage.util.errors import SetupError


@pytest.fixture
def import_build(project, monkeypatch):
    """Return a function that imports the text of a BUILD file, and returns the entries and the notes."""
    monkeypatch.chdir(project.path)
    project.write_file("MODULE.bazel", "")

    def import_build(source, *true_conditions):
        builder = import_bazel(project.write_file("t/BUILD", source), true_conditions)
        return parse_list(builder.format_text(), "list", project.path), "\n".join(builder.format_notes())

    return import_build


def get_allowed_backends(entry):
    return [
        name for name in ("cpu", "cuda", "tpu", "xpu") if allows_backend(entry.options.backend, get_backend_names(name))
    ]


def test_shard_counts_and_backends_become_options(import_build):
    source = """
        load("//lib:rules.bzl", "jax_test", "py_deps", "visible")
        package(default_visibility = visible)
        jax_test(name = "a", srcs = ["a.py"], deps = [":x"] + py_deps("absl"),
                 shard_count = {"cpu": select({":tsan": 12, "//conditions:default": 5}), "tpu": 2})
        jax_test(name = "b", srcs = ["b.py"], shard_count = 3, disable_backends = ["cpu"])
        jax_test(name = "c", srcs = ["c.py"], enable_backends = ["cpu"], enable_configs = ["gpu_h100"])
        jax_test(name = "d", srcs = ["d.py"], args = ["-x"], backend_variant_args = {"gpu": ["--cases=4"]},
                 backend_tags = {"tpu": ["manual"]})
        jax_test(name = "e", srcs = ["e.py"], enable_backends = ["gpu"], tags = ["manual", "exclusive"], size = "small")
        """
    (per_backend, no_cpu, no_tpu, gpu_variant, other_variant, manual), notes = import_build(source)
    assert [per_backend.options.get_shard_count(get_backend_names(backend)) for backend in ("cpu", "rocm", "tpu")] == [
        5,
        1,
        2,
    ]
    assert [no_cpu.options.get_shard_count(get_backend_names(backend)) for backend in ("cpu", "rocm", "tpu")] == [
        3,
        3,
        3,
    ]
    assert [get_allowed_backends(entry) for entry in (no_cpu, no_tpu, gpu_variant, other_variant, manual)] == [
        ["cuda", "tpu", "xpu"],
        ["cpu", "cuda"],
        ["cuda"],
        ["cpu", "xpu"],
        ["cuda"],
    ]
    assert (gpu_variant.target, gpu_variant.options.args) == ("t/d.py", ("-x", "--cases=4"))
    assert other_variant.options.args == ("-x",)
    assert (manual.state, manual.fault_backends) == (EntryState.KNOWN_FAULT, ())
    assert (manual.options.alone, manual.options.timeout) == (True, 60)
    assert ":tsan" in notes and "//lib:rules.bzl" in notes
    assert import_build(source, ":tsan")[0][0].options.get_shard_count(("cpu",)) == 12


def test_warning_fails_a_test_of_a_jax_macro_unless_env_overrides_it(project, import_build):
    source = """
        load("//jaxlib:jax.bzl", "jax_multiplatform_test", "jax_multiprocess_test", "jax_py_test")
        jax_multiplatform_test(name = "a", srcs = ["a.py"], env = {"OTHER": "1"})
        jax_multiprocess_test(name = "b", srcs = ["b.py"])
        jax_py_test(name = "c", srcs = ["c.py"])
        jax_py_test(name = "d", srcs = ["d.py"], env = {"PYTHONWARNINGS": "default"})
        py_test(name = "e", srcs = ["e.py"])
        """
    entries, _ = import_build(source)
    values = [dict(entry.options.env).get("PYTHONWARNINGS") for entry in entries]
    assert values == ["error", "error", "error", "default", None]

    test_source = """
        import unittest, warnings

        class T(unittest.TestCase):
            def test_silent(self): pass
            def test_warning(self): warnings.warn("deprecated", DeprecationWarning)

        if __name__ == "__main__":
            unittest.main()
        """
    for name in "abcde":
        project.write_file(f"t/{name}.py", test_source)
    project.write_file("imported.txt", project.run_command("import", "bazel", "t").out)
    outcomes = project.run_command("--list=imported.txt", "t/a.py", "t/d.py").outcomes
    assert [name for name, outcome in outcomes.items() if outcome != "pass"] == ["t/a.py::T::test_warning"]


def test_globs_loops_and_workspace_macros_are_evaluated(project, import_build):
    for name in ("x_test.py", "y_test.py", "old_test.py", "sub/z_test.py", "sub/BUILD", "data.txt"):
        project.write_file(f"t/{name}", "")
    # Bazel 7 follows the link, and omits the hidden file.
    project.write_file("t/._x_test.py", "")
    (project.path / "t" / "link").symlink_to(project.write_file("shared/l_test.py", "").parent)
    (project.path / "shared" / "loop").symlink_to(".")
    project.write_file(
        "lib/rules.bzl",
        """
        load("@rules_python//python:defs.bzl", "py_test")
        WIDTHS = [32, 64]
        def wide_test(name, width, **more):
            native.filegroup(name = name + "_files")
            py_test(name = "%s_%d" % (name, width), env = {"WIDTH": str(width)}, **more)
        """,
    )
    entries, notes = import_build("""
        load("//lib:rules.bzl", "WIDTHS", wide = "wide_test")
        files = glob(["**/*_test.py"], exclude = ["old*", "**/loop/*", "[x]*"])
        [py_test(name = f[:-3].split("/")[-1], srcs = ["util.py", f]) for f in files]
        [wide("w", width, srcs = ["//t:w.py"], args = ["--in $(location :data.txt)", "'a $$b'"]) for width in WIDTHS]
        py_library(name = "util", srcs = ["util.py"])
        test_suite(name = "all")
        """)
    assert [(entry.target, entry.options.name, entry.options.env[2:]) for entry in entries] == [
        ("t/link/l_test.py", "", ()),
        ("t/x_test.py", "", ()),
        ("t/y_test.py", "", ()),
        ("t/w.py", "", (("WIDTH", "32"),)),
        ("t/w.py", "w_64", (("WIDTH", "64"),)),
    ]
    assert entries[3].options.args == ("--in", "t/data.txt", "a $b")
    assert notes == "test_suite is not a rule for one test, and is not imported: all"


def test_imported_list_runs_and_unevaluated_targets_are_errors(project):
    project.write_file("WORKSPACE", "")
    project.write_file("t/check.sh", "#!/bin/sh\nexit $1")
    project.write_file(
        "t/a_test.py",
        """
        import os, unittest
        class Case(unittest.TestCase):
            def test_it(self):
                self.assertNotIn("BROKEN", os.environ)
        """,
    )
    project.write_file(
        "t/BUILD.bazel",
        """
        load("@cuda//:defs.bzl", "if_cuda")
        py_test(name = "by_hand", srcs = ["a_test.py"], tags = ["manual"])
        py_test(name = "broken", srcs = ["a_test.py"], env = {"BROKEN": "1"})
        py_test(name = "a_test", srcs = ["a_test.py"])
        py_test(name = "unknown", srcs = ["a_test.py"], args = if_cuda(["--cuda"]))
        sh_test(name = "zero", srcs = ["check.sh"], args = ["0"])
        sh_test(name = "no_skip", srcs = ["check.sh"], args = ["77"])
        cc_test(name = "not_built", srcs = ["a.cc"])
        """,
    )
    import_result = project.run_command("import", "bazel", "t")
    assert import_result.status == 0 and "args is known only to Bazel: unknown" in import_result.err
    assert project.run_list(import_result.out, "--devices", "cpu").outcomes == {
        "by_hand": "known_fault",
        "broken/t/a_test.py::Case::test_it": "fail",
        "t/a_test.py::Case::test_it": "pass",
        "unknown": "error",
        "zero": "pass",
        "no_skip": "fail",
        "not_built": "error",
    }


@pytest.mark.parametrize(
    ("source", "expected_error"),
    [
        ("py_test(name = 'a',\n srcs = [", "t/BUILD:2"),
        ("py_test(name = 'a', srcs = SOURCES)", "`SOURCES` not found"),
        ("py_library(name = 'a')", "no test targets"),
        ("py_test(name = 'a', srcs = ['a.py'])\n" * 2, "two targets named a"),
    ],
)
def test_invalid_build_file_is_rejected_with_the_cause(import_build, source, expected_error):
    with pytest.raises(SetupError, match=expected_error):
        import_build(source)
