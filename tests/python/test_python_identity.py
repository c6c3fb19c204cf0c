"""Every case runs exactly once, though each process names them in its own way."""

import pytest

#: Each import has the objects in another order, as a set of them would.
SHUFFLED = """
    import os, random, time, unittest, uuid, pytest
    from absl.testing import parameterized
    class Op:
        def __init__(self, number, made=None): self.number, self.made = number, made
    def shuffled(*values): return random.SystemRandom().sample(values, len(values))
    def note(*words): print(*words, file=open("ran", "a"), flush=True)

    @pytest.mark.parametrize("op", shuffled(*map(Op, range(4))))
    def test_order(op): note("order", op.number)
    @pytest.mark.parametrize("op", shuffled(*(Op(n, time.time()) for n in range(3))), ids="abc")
    def test_order_and_time(op): note("time", op.number)
    class T(parameterized.TestCase):
        @parameterized.parameters(*shuffled(*map(Op, range(3))))
        def test_absl(self, op): note("absl", op.number)
    @pytest.mark.parametrize("op", [lambda: 0, lambda: 1], ids=repr)
    def test_address(op): note("address", op())
    @pytest.mark.parametrize("n, key", [(0, str(uuid.uuid4())), (1, str(uuid.uuid4()))])
    def test_uuid(n, key): note("uuid", n)
    @pytest.mark.parametrize("op", {object(), object()})
    def test_alike(op): note("alike")
    @pytest.mark.parametrize("n", range(60))
    def test_many(n): pass
"""
RAN = {"order": 4, "time": 3, "absl": 3, "address": 2, "uuid": 2}


@pytest.mark.parametrize("isolation", ["cold", "process"])
def test_each_case_runs_once_when_ids_differ_between_processes(project, isolation):
    # The thread makes each test import the file, and with so many cases it collects only its own where it can.
    thread = "    import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
    source = SHUFFLED
    if isolation == "process":
        source += thread
    project.write_file("test_a.py", source)
    run = project.run_list("test_a.py\n#test_a.py::test_many", f"--isolation={isolation}")
    assert sorted(project.read_lines("ran")) == sorted(
        f"{name} {n}" for name, count in RAN.items() for n in range(count)
    )
    assert {name for name, outcome in run.outcomes.items() if outcome not in ("pass", "known_fault")} == {
        "test_a.py::test_alike[op0]",
        "test_a.py::test_alike[op1]",
    }
    assert "come from a set" in run.out
    assert "test_a.py::test_address[<function <lambda> at 0x>]" in run.rows


def test_case_that_changes_after_discovery_is_an_error(project):
    project.write_file(
        "test_a.py",
        """
        import os, pytest
        OPS = ["sub", "div"] if os.path.exists("seen") else ["add", "mul"]
        open("seen", "w").close()
        @pytest.mark.parametrize("op", OPS)
        def test_op(op): pass
        """,
    )
    run = project.run_list("test_a.py", "--isolation=cold")
    assert run.outcomes == {"test_a.py::test_op[add]": "error", "test_a.py::test_op[mul]": "error"}


def test_discovery_gets_as_many_devices_as_the_tests(project):
    project.write_file(
        "test_a.py",
        """
        import os, unittest
        class T(unittest.TestCase): pass
        for device in os.environ["CUDA_VISIBLE_DEVICES"].split(","): setattr(T, f"test_on_{device}", lambda _: None)
        """,
    )
    run = project.run_list("[gpus=2] test_a.py", "--devices=0,1", "--health=true")
    assert run.outcomes == {"test_a.py::T::test_on_0": "pass", "test_a.py::T::test_on_1": "pass"}
