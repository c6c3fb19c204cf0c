"""The names that are stored or shown to programs, which must not change when a Python identifier does.

`tests/data/every_field/journal.jsonl` has every record type, field, setting and entry option. Add each new one to it.
"""

import inspect
import json
import re
import shlex
import shutil
from dataclasses import dataclass, is_dataclass
from typing import Annotated, get_args

import pytest
from project import DATA

import faultcage
from faultcage.cli import run_command
from faultcage.model.options import EntryOptions
from faultcage.model.records import Record
from faultcage.model.schema import Key, from_mapping, get_field, get_schema, replace_fields, to_mapping
from faultcage.model.settings import OPTIONS
from faultcage.plan.project import build_run_settings, find_project, normalize_explicit_options
from faultcage.results.encoding import decode_record, encode_record

STORED_RUN = DATA / "every_field"
JOURNAL_LINES = (STORED_RUN / "journal.jsonl").read_bytes().splitlines()
STORED_RECORDS = [json.loads(line) for line in JOURNAL_LINES]
CSV_HEADER = (
    "test,outcome,cause,reason,attempts,duration_s,exit_code,signal,asserts,seed,runtime,isolation,device,host,log,"
    "backend,group,kernel,device_memory_mb,host_memory_mb,properties"
)


def collect_stored_names(value, data):
    """Yield the type and the name of each field that `data`, the stored form of the decoded `value`, gives."""
    if isinstance(value, EntryOptions):
        for token in shlex.split(data):
            yield EntryOptions, re.split("[.=]", token)[0]
    elif is_dataclass(value):
        for name in data.keys() - {"record", "format"}:
            yield type(value), name
            yield from collect_stored_names(get_field(value, name), data[name])
    elif isinstance(value, list):
        for item, item_data in zip(value, data, strict=True):
            yield from collect_stored_names(item, item_data)


def test_stored_records_are_unchanged_by_decoding_and_encoding():
    assert [json.loads(encode_record(decode_record(line))) for line in JOURNAL_LINES] == STORED_RECORDS


def test_stored_run_has_every_record_type_field_and_option():
    stored_names = set()
    for line, data in zip(JOURNAL_LINES, STORED_RECORDS, strict=True):
        stored_names.update(collect_stored_names(decode_record(line), data))
    data_types = {data_type for data_type, _ in stored_names}.union(get_args(Record))
    declared_names = {(data_type, name) for data_type in data_types for name in get_schema(data_type)}
    assert declared_names - stored_names == set()


def test_each_stored_option_is_a_flag_a_project_key_and_an_api_keyword(tmp_path, monkeypatch):
    option_values = {name: value for name, value in STORED_RECORDS[0]["settings"].items() if name in OPTIONS}
    flags = {flag for parameter in run_command.command.params for flag in parameter.opts}
    assert {f"--{name.replace('_', '-')}" for name in option_values} <= flags

    monkeypatch.chdir(tmp_path)
    settings = build_run_settings(normalize_explicit_options(option_values))
    assert json.loads(json.dumps({name: get_field(settings, name) for name in option_values})) == option_values

    del option_values["shard"], option_values["project"]
    lines = [f"{name.replace('_', '-')} = {json.dumps(value)}" for name, value in option_values.items()]
    (tmp_path / "faultcage.toml").write_text("\n".join(lines))
    assert to_mapping(build_run_settings({}))["health_timeout"] == option_values["health_timeout"]
    assert find_project().settings.keys() == option_values.keys()


def test_api_parameters_and_data_frame_keep_their_names():
    assert list(inspect.signature(faultcage.run).parameters)[:-1] == ["list", "results", "resume", "failed"]
    assert list(inspect.signature(faultcage.load).parameters) == ["run", "results"]
    frame = faultcage.load(run=STORED_RUN)
    assert ",".join(frame.columns) == CSV_HEADER
    assert frame.attrs.keys() == {"folder", "status", "notes"}


def test_csv_triage_json_and_page_data_keep_their_names(project):
    shutil.copytree(STORED_RUN, project.path / "results" / "stored")
    project.run_command("report", "stored", "--csv=table.csv", "--html=page.html")
    assert project.read_lines("table.csv")[:2] == [
        CSV_HEADER,
        "add,gpu_fault,memory_fault,illegal memory access,2,0.5,1,SIGABRT,3,7,shell,cold,0,node,logs/1-add.log,"
        'cuda,g89abcdef,add_kernel,64,128,"{""max_error"": 0.003}"',
    ]

    (group,) = json.loads(project.run_command("triage", "stored", "--json").out)["groups"]
    assert group.keys() == {"id", "title", "tests", "example", "in_common", "values"}

    data = json.loads(re.search(r'id="data">(.*?)</script>', (project.path / "page.html").read_text())[1])
    assert (
        " ".join(sorted(data)) == "devices evidence failing groups matrices operators outcomes properties rows timeline"
    )
    assert data["groups"][0].keys() == {"id", "title", "tests", "example", "traits", "values"}
    assert data["timeline"].keys() == {"seconds", "cuts", "lanes"}
    assert data["timeline"]["lanes"][0].keys() == {"label", "tracks", "bars", "events", "quarantines"}


def test_fields_are_reached_by_external_name_when_the_identifier_differs():
    @dataclass
    class Renamed:
        identifier: Annotated[int, Key("external")]

    assert to_mapping(Renamed(1)) == {"external": 1}
    assert from_mapping(Renamed, {"external": 2}) == replace_fields(Renamed(1), {"external": 2}) == Renamed(2)


def test_field_without_an_external_name_is_rejected():
    @dataclass
    class Undeclared:
        identifier: int

    with pytest.raises(TypeError, match=r"Undeclared\.identifier has no external name"):
        get_schema(Undeclared)
