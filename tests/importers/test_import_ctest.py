import sys

from cmake_project import configure_project, import_ctest_list, needs_cmake, run_ctest

from faultcage.lists.parser import parse_list
from faultcage.model.entries import EntryState
from faultcage.model.outcomes import FAILING_OUTCOMES

pytestmark = needs_cmake

CHECK_FUNCTION = """
    function(check name script)
      add_test(NAME "${name}" COMMAND sh -c "${script}")
      if(ARGN)
        cmake_parse_arguments(PARSE_ARGV 2 the "" "" "")
        set_tests_properties("${name}" PROPERTIES ${the_UNPARSED_ARGUMENTS})
      endif()
    endfunction()
"""
PROPERTY_TESTS = r"""
    check(passes "true")
    check(fails "exit 1")
    check("odd name #1 $ [x]" "test 'a  b' = \"a  b\"\ntrue")
    check(exits_77 "exit 77")
    check(skips "exit 3" SKIP_RETURN_CODE 3)
    check(skips_at_0 "true" SKIP_RETURN_CODE 0)
    check(skips_by_text "echo no device && false" SKIP_REGULAR_EXPRESSION "no dev")
    check(will_fail "exit 77" WILL_FAIL ON)
    check(will_not_fail "true" WILL_FAIL ON)
    check(will_crash "kill -SEGV $$" WILL_FAIL ON)
    check(text_outranks_status "echo OK && false" PASS_REGULAR_EXPRESSION "nothing;OK")
    check(text_then_crash "echo OK && kill -ABRT $$" PASS_REGULAR_EXPRESSION OK)
    check(bad_text "echo OK NaN >&2" PASS_REGULAR_EXPRESSION OK FAIL_REGULAR_EXPRESSION "N.N")
    check(will_fail_by_text "echo NaN" FAIL_REGULAR_EXPRESSION NaN WILL_FAIL ON)
    check(no_digit_class "echo 1" PASS_REGULAR_EXPRESSION "\\d")
    check(no_counts "echo aa" PASS_REGULAR_EXPRESSION "a{2}")
    check(dollar_is_the_very_end "printf OK" PASS_REGULAR_EXPRESSION "OK$")
    check(last_line_is_ended "printf BAD" FAIL_REGULAR_EXPRESSION "BAD\n")
    check(crlf "printf 'BAD\\r\\n'" FAIL_REGULAR_EXPRESSION "BAD\n")
    check(caret_is_the_very_start "echo a && echo OK" PASS_REGULAR_EXPRESSION "^OK")
    check(refused_pattern "echo ok" PASS_REGULAR_EXPRESSION "(?i)OK")
    string(ASCII 27 escape)
    check(red "printf '\\033[31m'" FAIL_REGULAR_EXPRESSION "${escape}.31m")
    check(slow "sleep 30" TIMEOUT 0.3)
    check(disabled "touch started" DISABLED ON)
    check(env [[test "$A" = "it's = 1" -a -z "$GONE" -a "$B" = "$(printf 'x\ny')"]]
          ENVIRONMENT "A=it's = 1;GONE;B=x\ny")
    check(modified [[test "$A $KEPT $NEW ${GONE-unset}" = "0:1:2 <:kept> n unset"]] ENVIRONMENT A=1
          ENVIRONMENT_MODIFICATION
          "A=set:9;A=reset:;A=path_list_append:2;A=path_list_prepend:0;KEPT=path_list_prepend:<;KEPT=string_append:>\
;NEW=path_list_append:n;GONE=unset:")
    check(working_directory "test -f CMakeLists.txt" WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})
    check(lacks_file "true" REQUIRED_FILES missing.bin)
    add_test(NAME not_built COMMAND no-such-program)
    check(uses "test -d data" FIXTURES_REQUIRED data)
    check(makes "mkdir data" FIXTURES_SETUP data)
    check(removes "rmdir data" FIXTURES_CLEANUP data)
    check(broken_set_up "false" FIXTURES_SETUP broken)
    check(needs_broken "true" FIXTURES_REQUIRED broken)
    check(skips_in_fixture "exit 3" FIXTURES_REQUIRED data SKIP_RETURN_CODE 3)
    check(second "rm first.txt" DEPENDS "first+")
    check(first+ "touch first.txt")
    check(slow_after_start "echo go && exec sleep 30" TIMEOUT_AFTER_MATCH "0.3;go")
"""
UNITTEST_SOURCE = """
    import os, unittest
    class Case(unittest.TestCase):
        def test_it(self):
            self.assertEqual(os.environ["VARIANT"], "plain")
"""


def read_entries(project):
    return parse_list((project.path / "list.txt").read_text(), "list.txt", project.path)


def test_imported_list_gives_the_same_verdicts_as_ctest(project):
    project.env |= {"GONE": "here", "KEPT": "kept"}
    configure_project(project, CHECK_FUNCTION + PROPERTY_TESTS)
    notes = import_ctest_list(project).err
    verdicts = project.run_command("--list", "list.txt", "--devices", "cpu").outcomes
    verdicts |= {name: "failing" for name, outcome in verdicts.items() if outcome in FAILING_OUTCOMES}
    assert not (project.path / "build" / "started").exists()
    assert verdicts == run_ctest(project)
    assert {name: verdicts[name] for name in ("env", "modified", "uses", "second", "needs_broken", "exits_77")} == {
        **dict.fromkeys(("env", "modified", "uses", "second"), "pass"),
        **dict.fromkeys(("needs_broken", "exits_77"), "failing"),
    }
    for name in ("FIXTURES_REQUIRED", "DEPENDS", "REQUIRED_FILES", "TIMEOUT_AFTER_MATCH", "not_built"):
        assert name in notes


def test_scheduling_properties_are_imported_and_unsupported_ones_are_reported(project):
    project.write_file("sub/CMakeLists.txt", "add_test(NAME a COMMAND false)")
    configure_project(
        project,
        """
        include(CTest)
        add_test(NAME a COMMAND true)
        set_tests_properties(a PROPERTIES RUN_SERIAL ON RESOURCE_LOCK "port;disk" TIMEOUT 7 PROCESSORS 4)
        add_subdirectory(sub)
        """,
    )
    last_log = project.write_file("build/Testing/Temporary/LastTest.log", "yesterday's run")
    result = import_ctest_list(project)
    first, second = read_entries(project)
    assert (first.options.alone, set(first.options.lock), first.options.timeout) == (True, {"port", "disk"}, 7)
    assert (second.target, second.options.dir, second.options.timeout) == ("a-2", "build/sub", 1500)
    assert "PROCESSORS is not honoured: a" in result.err
    assert last_log.read_text() == "yesterday's run"


def test_unittest_commands_become_python_entries_and_removed_tests_become_known_faults(project):
    for name in ("a", "b", "late", "shared", "judged", "hangs", "quiet", "x_mkl", "listed", "off"):
        project.write_file(f"test_{name}.py", UNITTEST_SOURCE)
    project.write_file("op_test.py", "import unittest\nclass OpTest(unittest.TestCase): pass")
    project.write_file("test_utils.py", "def close(a, b): pass")
    project.write_file("sub/test_kernel.cu", "")
    project.write_file("sub/util.cu", "")
    project.write_file(
        "sub/CMakeLists.txt", "file(GLOB ALL *.cu)\nlist(REMOVE_ITEM ALL test_kernel.cu util.cu) # Xid 31"
    )
    configure_project(
        project,
        f"""
        function(add_unittest name variant)
          add_test(NAME ${{name}} COMMAND env VARIANT=${{variant}} "{sys.executable}"
                   -u -m unittest --verbose ${{ARGN}})
        endfunction()
        file(GLOB OPS RELATIVE "${{CMAKE_CURRENT_SOURCE_DIR}}" "test_*.py")
        string(REPLACE ".py" "" OPS "${{OPS}}")
        list(REMOVE_ITEM OPS test_hangs) # # FIXME(ana): https://example.org/issues/1#c2
        list(REMOVE_ITEM OPS op_test) # op_test is a helper python file, not a test
        list(REMOVE_ITEM OPS test_utils test_gone)
        # run separately
        LIST(REMOVE_ITEM OPS test_late test_shared test_judged test_off
             test_listed  # wrong on (some) cards
        )
        # list(REMOVE_ITEM OPS test_a)
        if(NOT WITH_NET)
          list(REMOVE_ITEM OPS test_quiet)
        endif()
        foreach(op ${{OPS}})
          if(${{op}} MATCHES "_mkl$")
            list(REMOVE_ITEM OPS ${{op}})
          endif()
        endforeach()
        add_unittest(bundle plain ${{OPS}})
        add_unittest(renamed plain test_late.Case.test_it)
        add_unittest(other_variant hot test_shared)
        add_unittest(test_shared plain test_shared)
        add_unittest(judged hot test_judged)
        add_unittest(off plain test_off)
        set_tests_properties(judged PROPERTIES WILL_FAIL ON)
        set_tests_properties(off PROPERTIES DISABLED ON)
        add_subdirectory(sub)
        """,
        build_directory=".",
    )
    import_ctest_list(project, ".")
    entries = read_entries(project)
    assert {entry.target: entry.reason for entry in entries if entry.state is EntryState.KNOWN_FAULT} == {
        "test_off.py": "DISABLED in CTest",
        "test_hangs.py": "FIXME(ana): https://example.org/issues/1#c2",
        "test_listed.py": "wrong on (some) cards",
        "test_quiet.py": "removed at CMakeLists.txt:20 under if(NOT WITH_NET)",
        "test_x_mkl.py": "removed at CMakeLists.txt:24 under if(${op} MATCHES _mkl$)",
        "test_kernel": "Xid 31",
    }
    assert [entry.target for entry in entries if entry.kind == "shell"] == ["judged", "test_kernel"]
    outcomes = project.run_command("--list", "list.txt", "--devices", "cpu").outcomes
    assert {name: outcome for name, outcome in outcomes.items() if outcome != "known_fault"} == {
        **{f"test_{name}.py::Case::test_it": "pass" for name in ("a", "b", "late", "shared")},
        "other_variant/test_shared.py::Case::test_it": "fail",
        "judged": "pass",
    }


def test_modules_are_resolved_with_the_search_path_of_unittest(project):
    project.write_file("lib/pkg/test_deep.py", "import beside_the_run\n" + UNITTEST_SOURCE.replace("\n    ", "\n"))
    project.write_file("lib/pkg/test_relative.py", "from .test_deep import Case")
    project.write_file("lib/pkg/__init__.py", "")
    project.write_file("build/beside_the_run.py", "")
    configure_project(
        project,
        f"""
        foreach(name deep relative absent)
          add_test(NAME ${{name}} COMMAND ${{CMAKE_COMMAND}} -E env VARIANT=plain "{sys.executable}" -m unittest
                   pkg.test_${{name}})
          set_tests_properties(${{name}} PROPERTIES ENVIRONMENT PYTHONPATH=../lib)
        endforeach()
        """,
    )
    assert "remain commands, because a module is not found" in import_ctest_list(project).err
    assert project.run_command("--list", "list.txt", "--devices", "cpu").outcomes == {
        "lib/pkg/test_deep.py::Case::test_it": "pass",
        "lib/pkg/test_relative.py::Case::test_it": "pass",
        "absent": "fail",
    }
    assert run_ctest(project) == {"deep": "pass", "relative": "pass", "absent": "failing"}


def test_build_directory_without_tests_is_rejected(project):
    result = project.run_command("import", "ctest", ".")
    assert (result.status, result.out) == (2, "") and "has no CTestTestfile.cmake" in result.err
    configure_project(project, "")
    result = project.run_command("import", "ctest", "build")
    assert (result.status, result.out) == (2, "") and "finds no tests" in result.err


def test_th_command_verdict_comes_from_its_tests_and_not_its_exit_status(project):
    project.write_file("bin/th", f'#!/bin/sh\nexec "{sys.executable}" -m faultcage.embedded "$@"')
    configure_project(
        project,
        """
        set(th ${CMAKE_SOURCE_DIR}/bin/th -lfaulty -e)
        add_test(NAME add COMMAND ${th} "faulty.test('add')")
        add_test(NAME wrong COMMAND ${th} "faulty.test('wrongValue')")
        add_test(NAME off COMMAND ${th} "faulty.test('segfault')")
        set_tests_properties(off PROPERTIES DISABLED ON)
        add_test(NAME odd_add COMMAND ${th} "x = 1 faulty.test('add')")
        add_test(NAME odd_wrong COMMAND env X=1 ${th} "faulty.test('wrongValue')")
        """,
    )
    assert f"--th {project.path}/bin/th" in import_ctest_list(project).err
    result = project.run_command("--list=list.txt", "--th=embedded", "--devices=cpu")
    assert list(result.outcomes) == ["add", "wrong", "off", "odd_add", "odd_wrong"]
    assert list(result.outcomes.values()) == ["pass", "fail", "known_fault", "pass", "fail"]
    assert [row["runtime"] for row in result.rows.values()] == ["embedded"] * 3 + ["shell"] * 2


def test_regexes_match_raw_piped_output_and_exit_status_139_is_not_a_signal(project):
    configure_project(
        project,
        r"""
        add_test(NAME requires_colour COMMAND printf "\\033[32mok\\033[0m\\n")
        set_tests_properties(requires_colour PROPERTIES PASS_REGULAR_EXPRESSION "\\[32mok")
        add_test(NAME forbids_colour COMMAND printf "\\033[32mok\\033[0m\\n")
        set_tests_properties(forbids_colour PROPERTIES FAIL_REGULAR_EXPRESSION "\\[32m")
        add_test(NAME no_terminal COMMAND sh -c "test -t 1 || echo plain")
        set_tests_properties(no_terminal PROPERTIES PASS_REGULAR_EXPRESSION "plain")
        add_test(NAME own_status COMMAND sh -c "exit 139")
        add_test(NAME killed COMMAND sh -c "kill -SEGV $$")
        set_tests_properties(own_status killed PROPERTIES WILL_FAIL ON)
        """,
    )
    outcomes = project.run_list(import_ctest_list(project).out).outcomes
    assert list(outcomes.values()) == ["pass", "fail", "pass", "pass", "crash"]
    assert list(run_ctest(project).values()) == ["pass", "failing", "pass", "pass", "failing"]
