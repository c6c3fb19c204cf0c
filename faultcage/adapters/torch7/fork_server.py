"""The fork server of the embedded `th`."""

from faultcage.agent.forks import serve_forks
from faultcage.embedded.th import Interpreter
from faultcage.model.launch import build_module_command


def main() -> None:
    interpreter = Interpreter()
    child_argv = serve_forks()
    command_length = len(build_module_command("faultcage.embedded.th"))
    interpreter.run_command_line(child_argv[command_length:])
