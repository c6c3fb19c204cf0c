import random
import re

import pytest
from cmake_project import needs_cmake, run_ctest

from faultcage.importers.cmake_regex import translate_regex

FRAGMENTS = [*"aab1d.^$*+?|()[]-\\{}\n&", "\\d", "[^a]", "[a-d]", "(a|b)", "{1}", "[]a]", "[a-b-d]", "[\\d]"]


def find_mismatches(project, seed, case_count):
    """Generate `case_count` (pattern, text) pairs from `seed`, and return those on which CTest and Python differ."""
    rng = random.Random(seed)
    cases = []
    for _ in range(case_count):
        pattern = "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 5)))
        text = "".join(rng.choices([*"aab1dc-]\\\n", "{1}", pattern], k=rng.randint(1, 5))) + "\n"
        cases.append((pattern, text))
    commands = [
        f"add_test(t{index} printf %s [==[\n{text}]==])\n"
        f"set_tests_properties(t{index} PROPERTIES PASS_REGULAR_EXPRESSION [==[\n{pattern}]==])"
        for index, (pattern, text) in enumerate(cases)
    ]
    (project.path / "CTestTestfile.cmake").write_text("\n".join(commands))
    verdicts = run_ctest(project, ".")
    pass_count = list(verdicts.values()).count("pass")
    assert case_count / 10 < pass_count < case_count * 0.9
    return [case for index, case in enumerate(cases) if matches_in_python(*case) != (verdicts[f"t{index}"] == "pass")]


def matches_in_python(pattern, text):
    """Return True if the translation of the CMake `pattern` matches in `text`."""
    try:
        translated_pattern = translate_regex(pattern)
    except ValueError:
        return False
    assert translated_pattern.isprintable()
    return bool(re.search(translated_pattern, text, re.S))


@needs_cmake
@pytest.mark.filterwarnings("error")
def test_random_patterns_match_the_same_texts_as_in_ctest(project):
    assert find_mismatches(project, seed=1, case_count=400) == []


@pytest.mark.parametrize("pattern", ["a**", "a*?", "(a*)+", "(a", "a)", "[a", "[z-a]", "a\\", "(?i)a"])
def test_pattern_that_cmake_rejects_raises_value_error(pattern):
    with pytest.raises(ValueError):
        translate_regex(pattern)
