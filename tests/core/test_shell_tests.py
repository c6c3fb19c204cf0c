import os
import signal
import subprocess
import sys

import pexpect
import pytest
from project import COMMAND, wait_until

import faultcage
from faultcage.process.terminal import KEPT_BYTES


def test_every_kind_of_command_exit_gets_its_outcome(project):
    project.write_file("sub/script", "exit 0\n").chmod(0o755)
    finished = project.run_list(
        r"""
        passes $ true
        fails $ echo wrong answer; exit 3
        skips $ echo no such unit; exit 77
        missing $ no-such-program
        segfaults $ kill -SEGV $$
        wrapped $ sh -c 'kill -ABRT $$'; exit $?
        [timeout=0.5] hangs $ sleep 100
        [xfail] expected $ false
        [xfail] unexpected $ true
        [xfail] crash_is_never_expected $ kill -SEGV $$
        [xfail] nor_is_a_missing_program $ no-such-program
        [env.A='x y' dir=sub] options $ test "$A" = 'x y' && test -f script && [[ $FAULTCAGE_SEED == 5 ]]
        [dir=nowhere] no_directory $ true
        no_shebang $ sub/script
        reads_input $ ! read -r a && ! read -r b </dev/tty
        on_a_terminal $ test -t 1
        says_fault $ echo 'CUDA error: device-side assert triggered'
        faults $ echo 'CUDA error: device-side assert triggered'; exit 1
        [fail_regex=WRONG] pattern $ printf 'WR\033[0mONG'
        # it wedges the card
        ##hazard $ touch started
        """,
        "--seed=5",
    )
    assert finished.status == 1
    assert finished.outcomes == {
        "passes": "pass", "fails": "fail", "skips": "skip", "missing": "error", "segfaults": "crash",
        "wrapped": "crash", "hangs": "timeout", "expected": "xfail", "unexpected": "xpass",
        "crash_is_never_expected": "crash", "nor_is_a_missing_program": "error", "options": "pass",
        "no_directory": "error", "no_shebang": "pass", "reads_input": "pass", "on_a_terminal": "pass",
        "says_fault": "pass", "faults": "gpu_fault", "pattern": "fail", "hazard": "known_fault",
    }  # fmt: skip
    assert (finished.rows["fails"]["exit_code"], finished.rows["segfaults"]["signal"]) == ("3", "SIGSEGV")
    assert (finished.rows["skips"]["reason"], finished.rows["hazard"]["reason"]) == (
        "no such unit",
        "it wedges the card",
    )
    assert finished.rows["faults"]["cause"] == "device_assert"
    assert not (project.path / "started").exists()
    assert "Pass rate 30.0% (6 of 20)" in finished.out


def test_pipelines_entry_options_and_set_lines_hide_no_failure(project):
    finished = project.run_list(
        """
        [will_fail] inverted $ false
        [will_fail] fault $ echo 'CUDA error: an illegal memory access was encountered'; false
        [fail_regex=.*WRONG] long $ seq 200000
        copied $ sh -c 'exit 3' 'a|b' 2>&1 | tee copy | tail -1
        copied_crash $ sh -c 'kill -SEGV $$' | tee copy
        judged $ yes | grep -q y | tee copy
        went_on $ cd . && sh -c 'kill -SEGV $$'; echo "status $?"
        looped $ for signal in KILL 0; do true | sh -c "kill -$signal \\$\\$"; done; exit 77
        meant $ sh -c 'kill -SEGV $$'; test $? = 139
        negated $ ! sh -c 'kill -ABRT $$'
        limited $ timeout -s KILL 0.01 sleep 100; true
        nested_shell $ bash -c "sh -c 'kill -SEGV \\$\\$'; true"
        set -eo pipefail
        piped $ false | cat
        followed $ false; true
        """
    )
    assert " ".join(finished.outcomes.values()) == (
        "pass gpu_fault pass fail crash pass crash crash pass pass pass crash fail fail"
    )
    assert [finished.rows[name]["signal"] for name in ("went_on", "looped")] == ["SIGSEGV", "SIGKILL"]


def test_printed_command_reproduces_a_failure(project):
    finished = project.run_list('ok $ true\n"-it\'s\\n\\u001b[2J odd" $ echo $FAULTCAGE_SEED >>seeds; false')
    assert "\x1b" not in finished.out
    command = next(line for line in finished.out.splitlines() if "reproduce:" in line).partition(":")[2]
    assert subprocess.run(["bash", "-c", command], cwd=project.path, env=project.env).returncode == 1
    assert len(project.read_rows()) == 1
    assert project.read_lines("seeds") == [finished.rows["ok"]["seed"]] * 2


def test_retries_apply_only_to_nonfatal_failures(project):
    finished = project.run_list(
        """
        flaky $ echo $FAULTCAGE_SEED >>a; test $(wc -l <a) = 2
        broken $ false
        crashes_once $ test -e b || { touch b; kill -SEGV $$; }
        fails_then_crashes $ test -e c && kill -SEGV $$; touch c; false
        fails_then_skips $ test -e d && exit 77; touch d; false
        """,
        "--retries=2",
    )
    assert [(row["outcome"], row["attempts"]) for row in finished.rows.values()] == [
        ("flaky", "2"), ("fail", "3"), ("crash", "1"), ("crash", "2"), ("fail", "3")
    ]  # fmt: skip
    assert len(set(project.read_lines("a"))) == 1


def test_no_process_outlives_its_test(project):
    finished = project.run_list(
        """
        daemon $ setsid env -i sleep 100 & echo $! >daemon
        daemon_is_gone $ ! kill -0 $(cat daemon)
        hundreds $ for i in $(seq 300); do setsid sleep 100 & done
        [timeout=1] deaf $ trap '' TERM; (setsid sleep 100 &); sleep 100
        [timeout=1] told_first $ setsid sh -c 'trap "touch told; exit" TERM; sleep 100 & wait' & wait
        [timeout=1] stopped $ kill -STOP $$
        kills_its_supervisor $ trap '' HUP; setsid sleep 100 & kill -9 $PPID; sleep 100
        kills_its_group $ kill -9 0
        after $ true
        """
    )
    assert " ".join(finished.outcomes.values()) == "pass pass pass timeout timeout timeout crash crash pass"
    assert (project.path / "told").exists()
    assert not project.find_processes()


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_no_process_outlives_a_killed_driver(project, kill):
    project.write_file("list.txt", "a $ trap '' TERM HUP; setsid sleep 100 & touch up; sleep 100")
    driver = project.start_command("--list", "list.txt", start_new_session=True)
    wait_until((project.path / "up").exists)
    kill(driver.pid, signal.SIGKILL)
    project.wait_for_command(driver)
    wait_until(lambda: not project.find_processes())


def test_binary_huge_and_endless_output_and_unsafe_names_are_handled(project):
    finished = project.run_list(
        r"""
        binary $ printf '\0\377\376\r\n'
        flood $ echo first; head -c 5000000 /dev/zero; echo last
        [fail_regex=WRONG] hidden $ head -c 2000000 /dev/zero; echo WRONG; head -c 2000000 /dev/zero
        [timeout=1] endless $ yes
        last_words $ python -c 'import ctypes; c = ctypes.CDLL(None); c.puts(b"bye"); c.abort()'
        "../../=escape" $ true
        "=1+1" $ true
        """
    )
    assert " ".join(finished.outcomes.values()) == "pass pass fail timeout crash pass pass"
    assert (project.latest / finished.rows["binary"]["log"]).read_bytes() == b"\0\xff\xfe\r\n"
    large_log = project.read_log("flood")
    assert large_log.startswith("first") and large_log.endswith("last\n") and len(large_log) < 2 * KEPT_BYTES + 100
    assert "bye" in project.read_log("last_words")
    assert len(list((project.latest / "logs").iterdir())) == 7
    assert "'=1+1" in finished.rows
    assert faultcage.load(project.latest)["test"].iloc[-1] == "=1+1"


def test_fault_message_in_truncated_output_is_detected(project):
    large_output_command, fault_message = (
        "seq -f 'step %.0f' 130000",
        "CUDA error: an illegal memory access was encountered",
    )
    finished = project.run_list(
        f"""
        healthy $ {large_output_command}; {large_output_command}
        fault $ {large_output_command}; echo CUDA error 0; echo CUDA error 700; {large_output_command}
        across_the_cut $ yes | head -c {KEPT_BYTES - 30}; echo {fault_message}; {large_output_command}
        on_the_cpu $ {large_output_command}; echo No GPU/TPU found, falling back to CPU.; {large_output_command}
        """,
        *("--devices=0", "--health=true", "--kernel-log=absent/log"),
    )
    assert " ".join(finished.outcomes.values()) == "pass gpu_fault gpu_fault error"
    assert "error 700" in finished.rows["fault"]["reason"] and "error 700" not in project.read_log("fault")


def test_closed_stdout_loses_no_result(project):
    project.write_file("list.txt", "a $ true\nb $ true")
    reader, writer = os.pipe()
    os.close(reader)
    finished = project.wait_for_command(project.start_command("--list", "list.txt", stdout=writer))
    os.close(writer)
    assert (finished.status, finished.outcomes) == (0, {"a": "pass", "b": "pass"})


def test_terminal_shows_a_progress_bar(project):
    project.write_file("list.txt", "[timeout=60] slow $ until test -e seen; do sleep 0.05; done")
    env = {name: value for name, value in project.env.items() if name != "CI"} | {"TERM": "xterm"}
    with pexpect.spawn(sys.executable, [*COMMAND[1:], "--list", "list.txt"], cwd=project.path, env=env) as terminal:
        terminal.expect_exact("0 failing | slow", timeout=60)
        project.write_file("seen", "")
        terminal.expect_exact("Pass rate 100.0%", timeout=60)
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0


def test_lock_and_alone_options_prevent_concurrent_execution(project):
    exclusive_command = "mkdir {0} && sleep 0.1 && rmdir {0}"
    lines = [f"[lock=port] l{index} $ {exclusive_command.format('port')}" for index in range(4)]
    lines += [f"b{index} $ touch busy{index}; sleep 0.2; rm busy{index}" for index in range(3)]
    lines.insert(6, "[alone] solo $ sleep 0.1; ! ls busy* && ! ls port")
    assert set(project.run_list("\n".join(lines), "-j4").outcomes.values()) == {"pass"}


def test_longest_test_of_the_previous_run_starts_first(project):
    text = "a $ true\nb $ true\nc $ true\nlong $ sleep 1"
    project.run_list(text, "-j2")
    finished = project.run_list(text, "-j2")
    assert list(finished.rows) == ["a", "b", "c", "long"]
    starts = [start["test"] for start in project.read_records("start")]
    assert 3 in starts[:3]


def test_python_api_runs_and_loads_a_list(project, monkeypatch):
    monkeypatch.chdir(project.path)
    table = faultcage.run(project.write_file("list.txt", "a $ true\nb $ exit 4"), jobs=2, seed=0)
    assert table[["test", "outcome", "exit_code", "seed"]].values.tolist() == [["a", "pass", 0, 0], ["b", "fail", 4, 0]]
    assert table.attrs["status"] == 1
    assert faultcage.load().equals(table)
    assert faultcage.run("list.txt", tests=["a"])["test"].tolist() == ["a"]
    with pytest.raises(faultcage.SetupError, match="no list"):
        faultcage.run("absent")
