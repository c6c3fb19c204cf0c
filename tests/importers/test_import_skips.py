import json

import pytest

from faultcage.importers.skips import SkipList
from faultcage.util.errors import SetupError


def import_skips(tmp_path, text, **options):
    """Return the SkipList, created with `options`, for a file that contains `text`."""
    (tmp_path / "skips").write_text(text)
    skip_list = SkipList(**options)
    skip_list.add_file(tmp_path / "skips")
    return skip_list


def test_imported_skips_disable_their_tests_and_keep_their_reasons(project):
    project.write_file(
        "unit/test_ops.py",
        """
        import unittest, pytest

        @pytest.mark.parametrize("shape", ["1-64-f16", "64-1-f16", "a*b #c", "a-b #c"])
        def test_dot(shape): pass

        def test_bare(): pass

        class TestNNCPU(unittest.TestCase):
            def test_pad_cpu_float32(self): pass
            def test_on_mac(self): pass
            def test_on_rocm(self): pass
        """,
    )
    test_ids = 'test_ops.py::test_dot[r"[^-]*-64"]@regexp\ntest_ops.py::test_dot[a*b #c]'
    project.write_file("triton.txt", f"# https://example.org/1\n# wrong sums\n{test_ids}\n\ntest_bare  # hangs")
    disabled = {"pad": ["7", "https://example.org/7", []], "on_mac": ["u", ["mac"]], "on_rocm": ["u", ["rocm"]]}
    disabled_tests = {f"test_{name} (__main__.TestNN)": details for name, details in disabled.items()}
    project.write_file("torch.json", json.dumps(disabled_tests))
    import_result = project.run_command("import", "skips", "triton.txt", "torch.json", "--root", "unit")
    assert "test_on_mac" in import_result.err
    run_result = project.run_list(import_result.out, "unit", "--devices=cpu", "--isolation=bundle")
    disabled_rows = [row for row in run_result.rows.values() if row["outcome"] != "pass"]
    assert {row["test"].rpartition("::")[2]: row["reason"] for row in disabled_rows} == {
        "test_dot[1-64-f16]": "https://example.org/1 wrong sums",
        "test_dot[a*b #c]": "https://example.org/1 wrong sums",
        "test_bare": "hangs",
        "test_pad_cpu_float32": "https://example.org/7",
    }


@pytest.mark.parametrize(
    "text",
    [
        "-Gemm.Half:*/Conv.*",
        "*-Gemm.Half:*/Conv.*",
        "./gemm_test --gtest_filter='Only.*-Gemm.Half:*/Conv.*' -v",
        'export GTEST_FILTER="-Gemm.Half:\\\r\n  */Conv.*"',
        "\ufeffGemm.Half\n*/Conv.*\n",
        "Gemm.Half:\n*/Conv.*:",
        "Only.This\n-Gemm.Half\n-*/Conv.*",
    ],
)
def test_googletest_filter_imports_only_its_negative_patterns(tmp_path, text):
    skip_list = import_skips(tmp_path, text, binary="build/gemm")
    assert skip_list.lines == ["#build/gemm::Gemm.Half", "#build/gemm::*/Conv.*"]
    assert ("Only." in text) == ("Only." in "".join(skip_list.format_notes()))


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("a.py::t\nwhat is this", "skips:2: 'what is this'"),
        ('a.py::t[r"("]@regexp', "skips:1: .*not a regular expression"),
        ('{"test_a (__main__.T)": 1.5}', "not in PyTorch's format"),
        ('{"test_a', "not valid JSON"),
    ],
)
def test_invalid_skip_list_is_rejected_with_the_cause(tmp_path, text, expected_error):
    with pytest.raises(SetupError, match=expected_error):
        import_skips(tmp_path, text)
