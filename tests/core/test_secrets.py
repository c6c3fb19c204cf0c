"""Secret values stay out of everything that a run writes."""

import base64
import os
import random
import signal
from dataclasses import dataclass
from typing import Annotated

import pytest
from project import wait_until

from faultcage.model.records import Note
from faultcage.model.schema import Key, Redaction
from faultcage.process import terminal
from faultcage.results.stored_secrets import SecretRedactor, restore_secrets
from faultcage.util.files import restrict_read_access
from faultcage.util.masking import Masker, encode_secret
from faultcage.util.secrets import is_secret

TOKEN = "hf_Qm9vZ2llV29vZ2llQm9vZ2ll0123456789xyz"
PASSWORD = "pa ss'w]0rd"


def read_directory_tree(directory):
    return "".join(f"{path}\n{path.read_text() if path.is_file() else ''}" for path in directory.rglob("*"))


def test_secret_variables_are_recognized_by_name():
    secret_names = """HF_TOKEN PGPASSWORD AWS_SECRET_ACCESS_KEY WANDB_API_KEY apiKey db_pass MYSQL_PWD GITHUB_PAT
        TOKEN_2 npm_config__authToken SLACK_WEBHOOK_URL DOCKER_AUTH_CONFIG API_KEY_PROD
        AZURE_STORAGE_CONNECTION_STRING"""
    other_names = """PATH PWD OLDPWD MAX_TOKENS TOKENIZERS_PARALLELISM SSH_AUTH_SOCK HF_TOKEN_PATH PASSWORD_FILE KEY _
        SORT_KEY_BITS XLA_PASS_FILTER GIT_AUTHOR_NAME CUDA_VISIBLE_DEVICES KEYBOARD BYPASS"""
    assert [name for name in secret_names.split() if not is_secret(name)] == []
    assert [name for name in other_names.split() if is_secret(name)] == []


@pytest.mark.parametrize(
    ("value", "text", "masked"),
    [
        (TOKEN, f"Bearer {TOKEN}{TOKEN}.", "Bearer ***."),
        (TOKEN, f"assert '{TOKEN[:12]}...{TOKEN[-13:]}' == hf_", "assert '***...***' == hf_"),
        ('a"b\\c/é1', 'a"b\\c/é1 "a\\"b\\\\c/\\u00e91" a%22b%5Cc%2F%C3%A91', '*** "***" ***'),
        ("line-one-of-a-key\nl4st-one", "  line-one-of-a-key\r\n  l4st-one\r\n", "  ***\r\n  ***\r\n"),
        ("db://me:hunter2@example", "bad password hunter2", "bad password ***"),
        ("a b/c+d1", "a+b%2Fc%2Bd1 a%20b/c%2Bd1", "*** ***"),
        ("://me:p%40ssw0rd@", "bad password p@ssw0rd, Basic bWU6cEBzc3cwcmQ=", "bad password ***, Basic ***Q="),
        ("postgres", "test_postgres.py /home/postgres: postgres", "test_postgres.py /home/postgres: ***"),
        ("root", "root of DB_PASS=root {'DB_PASS': 'root'}", "root of DB_PASS=*** {'DB_PASS': '***'}"),
    ],
)
def test_secret_is_masked_in_every_encoding_and_context(value, text, masked):
    assert Masker([("DB_PASS", value)]).mask_text(text) == masked


@pytest.mark.parametrize("value", [TOKEN, TOKEN * 4, "sunshine", "a?b>c~d?e>f~1"])
def test_base64_secret_is_masked_at_any_alignment(value):
    masker = Masker([("DB_PASS", value)])
    for user in ("", "a:", "ab:", "abc:"):
        for encode in (base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes):
            text = encode(f"{user}{value}@".encode()).decode()
            before, _, rest = masker.mask_text(text).partition("***")
            assert rest and len(before) <= len(user) * 4 / 3 + 1 and len(rest.strip("*\n=")) < 16
    assert masker.mask_text(other := base64.b64encode(value[::-1].encode()).decode()) == other


def test_log_has_no_secret_fragment_at_any_chunk_or_truncation_boundary(tmp_path, monkeypatch):
    masker, random_generator = Masker([("A_TOKEN", TOKEN), ("B_TOKEN", "s3cr3t")]), random.Random(1)
    output = f"<<{TOKEN}>>\n<s3cr3t>\n".encode() * 4
    for kept_byte_count in range(1, len(output)):
        monkeypatch.setattr(terminal, "KEPT_BYTES", kept_byte_count)
        capture, log, offset = terminal.Capture(), tmp_path / f"{kept_byte_count}.log", 0
        capture.open_log(str(log), masker)
        while offset < len(output):
            capture.write(output[offset : (offset := offset + random_generator.randint(1, 20))])
        printed, (head, _, rest) = capture.close(), log.read_text().partition("[...")
        assert set(head + rest.partition("...]")[2]) <= set("<>*\n")
        assert capture.is_truncated or (printed, head) == (output, "<<***>>\n<***>\n" * 4)


def test_masker_buffer_stays_small_for_repeated_secrets():
    masker, pending, visible_output = Masker([("A_TOKEN", TOKEN), ("B_TOKEN", "s3cr3t")]), b"", b""
    output = (TOKEN * 500 + "s3cr3t" * 500).encode()
    for start in range(0, len(output), 1001):
        masked, pending = masker.mask_chunk(pending + output[start : start + 1001], has_more_data=True)
        visible_output += masked
        assert len(pending) < 100
    assert set(visible_output) == set(b"*")


def test_run_output_has_no_secret_and_verdicts_are_unchanged(project):
    project.write_file(
        "test_login.py",
        """
        import os, pytest

        @pytest.mark.parametrize("token", [os.environ["HF_TOKEN"]])
        def test_login(token):
            assert token == "another"
        """,
    )
    list_text = f"""
        test_login.py
        [env.DB_PASSWORD="{PASSWORD}"] fails $ env; echo "no login with $DB_PASSWORD, $HF_TOKEN"; exit 1
        [pass_regex=Qm9vZ] sees $ echo $HF_TOKEN
        other $ cat list.txt
        inline $ API_KEY=k3y-in-a-command sh -c 'echo $API_KEY; exit 1'
        [env.X_TOKEN=1 env.Y_TOKEN=memory] faults $ echo 1 an illegal memory access was encountered; exit 1
    """
    env = {"HF_TOKEN": TOKEN}
    run = project.run_list(list_text, "--devices", "cpu", env=env)
    assert run.outcomes == {
        "test_login.py::test_login[<$HF_TOKEN>]": "fail",
        "fails": "fail",
        "sees": "pass",
        "other": "pass",
        "inline": "fail",
        "faults": "gpu_fault",
    }
    assert "no login with ***, ***" in run.rows["fails"]["reason"]
    assert project.read_log("faults") == "1 an illegal memory access was encountered\n"
    rerun = project.run_command("--failed", "-k", "login", env=env)
    assert rerun.outcomes == {"test_login.py::test_login[<$HF_TOKEN>]": "fail"}
    # Reports are made later, where the variable is no longer set.
    project.run_command("report", *(f"--{kind}=results/report.{kind}" for kind in ("html", "junit", "markdown")))
    refused = project.run_list(f"[env.DB_PASSWORD={TOKEN[::-1]}]\nexport DB_PASSWORD={TOKEN[::-1]}")
    visible_output = read_directory_tree(project.path / "results") + run.out + run.err + refused.err
    assert refused.status == 2
    assert [part for part in (TOKEN[3:12], TOKEN[-9:], TOKEN[:-9:-1], "]0rd", "k3y-in") if part in visible_output] == []


def test_resumed_run_restores_its_secrets(project):
    list_text = f"""
        waits $ test -e started || {{ touch started; sleep 600; }}
        [env.A_TOKEN="{PASSWORD}"] first $ echo "$A_TOKEN" >> seen
        [env.A_TOKEN=second-value env.COPY={TOKEN}] second $ echo "$A_TOKEN $COPY" >> seen
    """
    project.write_file("first.txt", "[env.A_TOKEN=unused-value] quick $ true")
    list_path, env = project.write_file("list.txt", list_text), {"HF_TOKEN": TOKEN}
    process = project.start_command("--list=first.txt", "--list=list.txt", "--devices", "cpu", "--jobs", "1", env=env)
    wait_until((project.path / "started").exists)
    process.send_signal(signal.SIGTERM)
    project.wait_for_command(process)
    without_secret = project.run_command("--resume")
    assert (without_secret.status, "HF_TOKEN" in without_secret.err) == (2, True)
    list_path.chmod(0o600)
    assert project.run_command("--resume", env=env).status == 0
    assert project.read_lines("seen") == [PASSWORD, f"second-value {TOKEN}"]
    assert "second-value" not in read_directory_tree(project.path / "results")
    assert [path.name for path in (project.latest, *project.latest.rglob("*")) if path.stat().st_mode & 0o077] == []


def test_url_credentials_are_secret_under_any_variable_name(project):
    list_text, proxy = "postgres://me:pw1@db/main", f"http://{TOKEN}@proxy:80"
    line = f"[env.DB_URL={list_text}] fails $ echo $DB_URL $A_PROXY ssh://git@host | tee -a seen; false"
    env = {"A_PROXY": proxy, "A_REMOTE": "ssh://git@host"}
    runs = [project.run_list(line, env=env), project.run_command("--failed", env=env)]
    runs += [project.run_command(command, "fails", env=env) for command in ("log", "reproducer")]
    assert project.read_lines("seen") == [f"{list_text} {proxy} ssh://git@host"] * 2
    assert project.read_log("fails") == "postgres***db/main http***proxy:80 ssh://git@host\n"
    visible_output = read_directory_tree(project.path / "results") + "".join(run.out + run.err for run in runs)
    assert "pw1" not in visible_output and TOKEN not in visible_output and "the secret DB_URL" in runs[-1].out


def test_stress_bisect_merge_and_import_mask_secrets_and_restrict_access(project):
    list_text = f"[env.A_TOKEN={TOKEN}]\nspoils $ touch mark\nvictim $ echo $A_TOKEN; test ! -e mark"
    project.write_file("list.txt", list_text).chmod(0o600)
    log = f"Running 1 test\n1/1 add ... [PASS]\nCompleted 1 asserts in 1 test with 0 failures and 0 errors\n{TOKEN}"
    project.write_file("old.log", log).chmod(0o600)
    common_options = ("--list=list.txt", "--devices=cpu")
    runs = [
        project.run_command("stress", "victim", *common_options, "--runs=2"),
        project.run_command("bisect", "order", "victim", *common_options, f"--reset=rm -f mark {TOKEN}"),
        project.run_command(*common_options, "--shard=1/1"),
    ]
    (project.path / "list.txt").unlink()
    runs += [
        project.run_command("merge", "latest"),
        project.run_command("import", "log", "old.log", env={"B_KEY": TOKEN}),
    ]
    run_directories = list((project.path / "results").glob("2*"))
    assert len(run_directories) == 5 and "Set the secret A_TOKEN" in read_directory_tree(project.path / "results")
    assert [
        path
        for directory in run_directories
        for path in (directory, *directory.rglob("*"))
        if path.stat().st_mode & 0o077
    ] == []
    assert TOKEN not in read_directory_tree(project.path / "results") + "".join(run.out + run.err for run in runs)


@pytest.mark.parametrize(
    ("parent_mode", "list_mode", "expected_mode"),
    [(0o755, 0o644, 0o755), (0o755, 0o640, 0o750), (0o755, 0o600, 0o700), (0o700, 0o644, 0o700), (0o755, 0o604, 0o700)],
)
def test_run_directory_is_no_more_readable_than_its_list(tmp_path, parent_mode, list_mode, expected_mode):
    source, run = tmp_path / "lists" / "list.txt", tmp_path / "run"
    source.parent.mkdir()
    source.touch()
    run.mkdir()
    for path, mode in ((source.parent, parent_mode), (source, list_mode), (run, 0o755)):
        path.chmod(mode)
    restrict_read_access(run, source)
    assert run.stat().st_mode & 0o777 == expected_mode
    if os.geteuid() == 0 and list_mode == 0o640:
        os.chown(source, -1, 12345)
        restrict_read_access(run, source)
        assert run.stat().st_mode & 0o777 == 0o700


def test_secret_in_a_command_option_is_not_stored_and_is_required_to_rerun(project):
    health = f"--health=IPMI_PASSWORD={TOKEN} printenv IPMI_PASSWORD | tee -a seen"
    assert project.run_list("a $ false", "--devices=0", health).status == 1
    refused = project.run_command("--failed")
    assert refused.status == 2 and "IPMI_PASSWORD" in refused.err and "Give --health again" in refused.err
    assert project.run_command("--failed", health).status == 1
    assert set(project.read_lines("seen")) == {TOKEN} and TOKEN not in read_directory_tree(project.path / "results")


@pytest.mark.parametrize("password", [TOKEN, "calvin"])
def test_secret_in_the_reset_command_is_not_stored_and_is_required_to_resume(project, password):
    project.write_file("list.txt", "spoils $ touch mark\nvictim $ test ! -e mark")
    reset = f"--reset=BMC_PASSWORD={password} env | grep ^BMC_ | tee -a seen; rm -f mark"
    runs = [project.run_command("bisect", "order", "victim", "--list=list.txt", reset, "--max-runs=1")]
    runs.append(project.run_command("bisect", "order", "--resume"))
    assert runs[-1].status == 2 and "Give --reset again" in runs[-1].err
    runs.append(project.run_command("bisect", "order", "--resume", reset))
    assert runs[-1].status == 0 and set(project.read_lines("seen")) == {f"BMC_PASSWORD={password}"}
    assert password not in read_directory_tree(project.path / "results") + "".join(run.out + run.err for run in runs)


def test_base64_secret_in_a_test_id_is_not_stored_and_the_test_can_run_again(project):
    source = """
        import base64, os, pytest

        @pytest.mark.parametrize("header", [base64.b64encode(b"me:" + os.environb[b"HF_TOKEN"]).decode()])
        def test_login(header):
            assert header == "another"
    """
    project.write_file("test_login.py", source)
    env = {"HF_TOKEN": TOKEN}
    runs = [project.run_list("test_login.py", env=env), project.run_command("--failed", env=env)]
    for run in runs:
        assert run.outcomes == {"test_login.py::test_login[bWU6<$HF_TOKEN~base64-0>g==]": "fail"}
    output = read_directory_tree(project.path / "results") + "".join(run.out + run.err for run in runs)
    assert base64.b64encode(TOKEN.encode()).decode()[8:24] not in output


def test_references_restore_every_encoding_of_a_secret(monkeypatch):
    value = "p@ss/w'rd-\u00e9-12345"
    monkeypatch.setenv("ENCODED_TOKEN", value)
    texts = [value, *encode_secret(value).values()]
    redacted = SecretRedactor("").redact_secrets(texts)
    assert all(text.startswith("@secret:$ENCODED_TOKEN") for text in redacted)
    assert restore_secrets(redacted, []) == texts


def test_new_text_field_is_masked_unless_it_declares_another_redaction(monkeypatch):
    @dataclass
    class NewRecord:
        text: Annotated[str, Key("text")]
        nested: Annotated[dict[str, list[Note]] | None, Key("nested")]
        verbatim: Annotated[str, Key("verbatim"), Redaction.NONE]

    value = "value-for-a-new-field"
    monkeypatch.setenv("NEW_FIELD_TOKEN", value)
    stored = SecretRedactor("").redact_record(NewRecord(value, {"key": [Note(value)]}, value))
    assert stored == NewRecord("***", {"key": [Note("***")]}, value)
