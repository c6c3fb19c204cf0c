"""The standalone launch: the command that runs one test without the driver."""

import subprocess

from faultcage.adapters.interface import RunContext
from faultcage.adapters.registry import AdapterCache
from faultcage.results.journal import read_run


def test_standalone_launch_gives_the_verdict_without_the_driver(project):
    project.write_file(
        "mini.lua",
        """
        local tester, tests = torch.Tester(), torch.TestSuite()
        tests["it's a+b"] = function() tester:assert(true) end
        tests["it's a+b too"] = function() tester:assert(false) end
        return {test = function(names) tester:add(tests); tester:run(names) end}
        """,
    )
    lines = '[lib=mini env.WANTED=yes]\n"it\'s a+b"\n"it\'s a+b too"\nsees $ test $WANTED = yes\nfails $ exit 3'
    project.run_list(lines, "--th", "embedded", "--devices", "cpu")
    run = read_run(project.latest.resolve())
    adapters = AdapterCache(RunContext(run.header.settings, project.path, "cpu"))
    launches = [adapters[test.kind].build_standalone_launch(test) for test in run.tests]
    statuses = [
        subprocess.run(launch.argv, cwd=launch.cwd, env=project.env | dict(launch.env)).returncode
        for launch in launches
    ]
    assert statuses == [0, 1, 0, 3]
    assert launches[0].argv[0] == "faultcage-th"
