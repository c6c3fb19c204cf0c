"""The commands in the docs give the documented results, every link has a target, and the reference is current.

In a `console` block, a line that starts with `$` is a command. It must exit 0, or N if it ends in `# exits N`. The
lines below it are its output, in which `...` stands for any text; with none, the output is not checked.
"""

import re
import runpy
import shlex
import shutil
import subprocess

import pytest
from project import COMMAND, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
#: Runs the tasks of an array one after another, as `sbatch --parsable --wait SCRIPT` would on one node.
MOCK_SBATCH = r"""#!/bin/bash
    tasks=$(sed -n 's/^#SBATCH.*--array=1-\([0-9]*\).*/\1/p' "$3")
    for task in $(seq "$tasks"); do
        SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$task SLURM_ARRAY_TASK_COUNT=$tasks bash "$3" >&2
    done
    echo '7;cluster'
"""


def iterate_commands(page):
    """Yield each command in `page`, with its expected exit status and a pattern for its output."""
    for language, text in CODE_BLOCK.findall(page.read_text()):
        if language == "console":
            for step in re.split(r"^\$ ", text, flags=re.M)[1:]:
                command, _, output = step.partition("\n")
                expected_status = 0
                if status_match := re.search(r"# exits (\d+)$", command):
                    expected_status = int(status_match[1])
                parts = re.split(r"^\.\.\.\n|\.\.\.", output or "...", flags=re.M)
                yield command, expected_status, ".*".join(map(re.escape, parts))
        elif language == "yaml":
            steps = re.findall(r"run: (runtests .*)", text)
            assert steps
            yield from ((step, 0, ".*") for step in steps)
        elif language == "bash":  # a script, whose second line names its file
            yield f"printf %s {shlex.quote(text)} > {text.splitlines()[1].removeprefix('# ')}", 0, ""


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda page: page.name
)
def test_console_commands_give_the_documented_status_and_output(project, page):
    example_directory = shutil.copytree(
        ROOT / "examples" / "port", project.path / "port", ignore=shutil.ignore_patterns("results")
    )
    project.write_file("bin/runtests", f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"')
    project.write_file("bin/sbatch", MOCK_SBATCH)
    env = project.env | {"PATH": f"{project.path}/bin:{project.env['PATH']}", "GITHUB_STEP_SUMMARY": "summary.md"}
    commands = list(iterate_commands(page))
    # One shell runs them all, so that its variables last. Each command's output and status end in a NUL.
    script = "".join(f"{command}\nprintf '\\0%s\\0' $?\n" for command, _, _ in commands)
    shell = subprocess.run(
        ["bash", "-c", script], cwd=example_directory, env=env, input="", capture_output=True, text=True
    )
    assert "faultcage/cli/" not in shell.stderr, shell.stderr  # A traceback exits 1, like a failed run.
    outputs_and_statuses = shell.stdout.split("\0")
    for (command, status, pattern), output, actual_status in zip(
        commands, outputs_and_statuses[:-1:2], outputs_and_statuses[1::2], strict=True
    ):
        assert int(actual_status) == status, f"{command}\n{output}\n{shell.stderr}"
        assert re.fullmatch(pattern, output, re.S), f"{command}\n{output}"


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def test_every_link_has_an_existing_target():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
            target = page.parent / (path or page.name)
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", read_prose(target), re.M)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"](docs/{page.name}) |" not in PAGES[0].read_text()] == []


@pytest.fixture(scope="module")
def reference_generator():
    return runpy.run_path(ROOT / "scripts" / "generate_reference.py")


def test_reference_matches_the_declarations(reference_generator):
    actual_text = (ROOT / "docs" / "reference.md").read_text()
    assert actual_text == reference_generator["render_reference"](), "Run: python scripts/generate_reference.py"


def test_reference_describes_every_item(reference_generator):
    undescribed_names = re.findall(r"^\| `(.*)` \|  \|$", reference_generator["render_reference"](), re.M)
    assert undescribed_names == [], "Give each a help text, or a `#:` comment above its declaration"


def test_described_environment_variables_match_the_source(reference_generator):
    sections = reference_generator["load_variables"]().values()
    described_names = {name for section in sections for names in section for name in names.split()}
    source_paths = [path for path in (ROOT / "faultcage").rglob("*") if path.suffix in (".py", ".lua")]
    source_names = {name for path in source_paths for name in re.findall(r"\b[A-Z][A-Z0-9_]+\b", path.read_text())}
    own_names = {name for name in source_names if re.fullmatch(r"FAULTCAGE_\w+", name)}
    assert own_names - described_names == set(), "Add these to scripts/environment_variables.toml"
    assert described_names - source_names == set(), "Remove these from scripts/environment_variables.toml"
