"""The commands of a Python harness, with the names that their fields have on the channel."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence


class TestLocation(NamedTuple):
    """What a harness needs to find a test."""

    file: str
    #: The test's id within its file.
    test_id: str
    #: The digests that `CaseIndex.find_runnable` compares.
    identity: dict[str, list[int]] | None = None
    #: For a script: which of its suite runs has the test.
    suite_run_index: int = 0

    def to_message(self) -> dict[str, Any]:
        return {"file": self.file, "test": self.test_id, "identity": self.identity, "suite_run": self.suite_run_index}

    @staticmethod
    def from_message(message: dict[str, Any] | None) -> TestLocation | None:
        """Return the location in `message`, or None if it names no test."""
        if not message or "test" not in message:
            return None
        return TestLocation(message["file"], message["test"], message["identity"], message["suite_run"])


class Command(NamedTuple):
    #: The test to run. None asks for a listing of the file's tests, or for the result of a search.
    test: TestLocation | None = None
    #: The test that the harness will probably run next. Fixtures that the two tests share stay set up.
    next_test: TestLocation | None = None
    #: The file to list, if `test` is None.
    listed_file: str = ""
    #: The name under which the test's file, or `listed_file`, is imported.
    module: str = ""
    #: The index of the test among the cases of its function, and their number. Narrowing needs them.
    case_position: Sequence[int] | None = None
    #: The number of suite runs that the script made during discovery.
    suite_run_count: int = 1
    #: The test has an accelerator, so running on the CPU is a failure.
    expects_accelerator: bool = False

    def to_message(self) -> dict[str, Any]:
        assert self.test
        return {
            **self.test.to_message(),
            "next": self.next_test and self.next_test.to_message(),
            "module": self.module,
            "place": self.case_position,
            "suite_run_count": self.suite_run_count,
            "accelerated": self.expects_accelerator,
        }

    @staticmethod
    def from_message(message: dict[str, Any]) -> Command:
        test = TestLocation.from_message(message)
        if not test:
            return Command(listed_file=message.get("list_file", ""), module=message.get("module", ""))
        return Command(
            test,
            next_test=TestLocation.from_message(message["next"]),
            module=message["module"],
            case_position=message["place"],
            suite_run_count=message["suite_run_count"],
            expects_accelerator=message["accelerated"],
        )
