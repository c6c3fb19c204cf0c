def test_bash_completes_commands_options_lists_and_tests(project):
    project.run_list('"t.py::A::one[a b]" $ true\n"t.py::B::two" $ true')
    expected = {
        "doc": ["doctor "],
        "--per": ["--per-device "],
        "stress --isolation c": ["cold "],
        "import sk": ["skips "],
        "--list smo": ["smoke "],
        "log t.py::": ["A::", "B::"],
        "--devices=cpu t.py::A::o": ["one\\[a\\ b\\] "],
    }
    for partial_arguments, completions in expected.items():
        line = f"runtests {partial_arguments}"
        env = {"_RUNTESTS_COMPLETE": "bash_complete", "COMP_LINE": f"{line} -j1", "COMP_POINT": str(len(line))}
        assert project.run_command(env=env).out.splitlines() == completions
