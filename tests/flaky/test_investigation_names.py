"""The keys of `investigation.jsonl` and of the JSON output, which must not change when a Python identifier does."""

import json

from test_bisect_commits import Repository

BISECTION_KEYS = {"culprits", "confidence", "runs", "status", "candidates", "folder"}


def run_investigation(project, *arguments):
    """Return the JSON output of the command `arguments`, the keys of its parameters, and its last note of each type."""
    project.write_file("list.txt", "polluter $ touch stale\ntarget $ [ ! -e stale ]")
    output = json.loads(project.run_command(*arguments, "target", "--list=list.txt", "--json").out)
    (notes_path,) = project.path.glob("results/*/investigation.jsonl")
    parameters, *notes = map(json.loads, notes_path.read_text().strip().splitlines())
    return output, parameters.keys(), {note.pop("note"): note for note in notes}


def get_note_keys(notes):
    return {note_type: set(note) for note_type, note in notes.items()}


def test_stress_keeps_its_keys(project):
    project.write_file("stale", "")
    output, parameter_keys, notes = run_investigation(project, "stress", "--runs=1", "--seed=5", "--no-diagnosis")
    assert output.keys() == {"tests", "confidence", "runs", "unexplained", "folder"}
    assert output["tests"][0].keys() == {"test", "failures", "runs", "interval", "kind", "seed", "device", "messages"}
    assert output["tests"][0]["messages"][0].keys() == {"message", "count"}
    assert parameter_keys == {"in_order", "reset", "seed"}
    assert get_note_keys(notes) == {"limits": {"limits"}, "sample": {"test", "sample", "corrects"}}
    failed, seed, device, loaded, outcome, _message, log, exit_code = notes["sample"]["sample"]
    assert (failed, seed, device, loaded, outcome, exit_code) == (True, 5, "", False, "fail", 1)
    assert log.endswith(".log")


def test_bisect_order_keeps_its_keys(project):
    output, parameter_keys, notes = run_investigation(project, "bisect", "order", "--max-runs=1")
    assert output.keys() == BISECTION_KEYS | {"list", "reproduce"}
    assert output["candidates"][0].keys() == {"name", "chance"}
    assert parameter_keys == {"reset", "bundled", "seed"}
    assert get_note_keys(notes) == {
        "lineup": {"lineups"},
        "probe_start": {"probe", "probe_count", "first_row"},
        "probe": {"lineup", "prefix", "later", "sample"},
    }
    assert notes["lineup"]["lineups"] == [{"names": ["polluter"], "bundled": False, "source": "the list", "seed": None}]


def test_bisect_commits_keeps_its_keys(project):
    repository = Repository(project)
    good = repository.create_commit()
    repository.create_commit()
    output, parameter_keys, notes = run_investigation(project, "bisect", "commits", "--good", good, "--max-runs=1")
    assert output.keys() == BISECTION_KEYS | {"builds", "untestable"}
    assert parameter_keys == {"good", "bad", "build", "seed"}
    assert get_note_keys(notes) == {
        "workshop": {"folder"},
        "modules": {"names"},
        "programs": {"names"},
        "libraries": {"names"},
        "visit": {"commit", "first_row"},
        "build": {"commit", "seconds"},
        "runs": {"commit", "seconds", "failures", "runs"},
    }
