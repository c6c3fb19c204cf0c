"""Parsing th lines, as shell scripts have them: `th -lcutorch -e "cutorch.test('name')"` and its variants."""

import re
import shlex
from dataclasses import replace

from faultcage.adapters.torch7 import TORCH7
from faultcage.model.entries import Entry, split_reason
from faultcage.model.options import EntryOptions, parse_options

_TOKEN = r"""(?:[^\s'"\\<>|&;]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")++"""
TH_LINE = re.compile(
    rf"(?:time\s+)?(?P<env>(?:[A-Za-z_]\w*=(?:{_TOKEN})?\s+)*+)(?:timeout\s+(?P<timeout>\w\S*)\s+)?"
    r"(?P<program>(?:\S*/)?(?:th|luajit))\s+(?=[-\u2013\u2014])"
)
_ARGUMENTS = re.compile(rf"(?:(?!\d>|#){_TOKEN}\s*)*+")
#: What may follow the command without changing which test runs.
_COMMAND_SUFFIX = re.compile(
    rf"(?:\s*(?:\d?>&[\d-]|(?:\d?>>?|&>>?|>&|<)\s*{_TOKEN}|\|&?\s*tee(?:\s+(?!#){_TOKEN})*+"
    rf"|\|\|\s*(?:true|:|exit(?:\s+[\w$?]+)?|echo(?:\s+(?!#){_TOKEN})*+)|;|&(?!&)))*+\s*(?:#+(.*))?"
)
_STRING = r"""(?:'[^'\\]*'|"[^"\\]*")"""
_TABLE = rf"\{{\s*(?:{_STRING}\s*[,;]?\s*)++\}}"
_REQUIRE = re.compile(r"""\s*require\s*\(?\s*['"]([\w.-]+)['"]\s*\)?\s*;?""")
_CALL = re.compile(
    rf"\s*(?P<lib>\w+)\.(?P<call>test\w*)\s*"
    rf"(?:(?P<bare>{_STRING}|{_TABLE})|\(\s*(?:(?P<names>{_STRING}|{_TABLE}|nil)\s*(?:,\s*(?P<seed>\d+)\s*)?)?\))\s*;?\s*"
)
_EXAMPLE = "th -lcutorch -e \"cutorch.test('name')\""


def convert_call_to_th_line(text: str) -> str:
    """Return the th line for `text` if it is only a call, such as `nn.test()`, and otherwise an empty string."""
    if ".test" not in text:
        return ""
    call = split_reason(text)[0]
    if not _CALL.fullmatch(call):
        return ""
    return f"th -e {shlex.quote(call)}{text[len(call) :]}"


def parse_th_line(text: str, options: EntryOptions) -> list[Entry]:
    """Return an entry for each test that `text` names, which must match TH_LINE. Raise ValueError if it is invalid."""
    prefix = TH_LINE.match(text)
    assert prefix
    arguments, reason = _split_arguments_and_reason(text, prefix)
    libraries, code = _parse_th_arguments(arguments)
    while require_call := _REQUIRE.match(code):
        libraries.append(require_call[1])
        code = code[require_call.end() :]
    call = _CALL.fullmatch(code)
    if not call:
        raise ValueError(f"expected a call to a test function, as in {_EXAMPLE}")

    option_tokens = [f"env.{assignment}" for assignment in shlex.split(prefix["env"])]
    if prefix["timeout"]:
        option_tokens.append(f"timeout={prefix['timeout']}")
    if call["seed"]:
        option_tokens.append(f"seed={call['seed']}")
    options = parse_options(shlex.join(option_tokens), options)
    other_libraries = tuple(name for name in libraries if name not in (call["lib"], "torch"))
    options = replace(options, lib=call["lib"], call=call["call"], require=other_libraries or options.require)

    quoted_names = re.findall(_STRING, call["bare"] or call["names"] or "")
    names = [strip_pattern_anchors(quoted_name[1:-1]) for quoted_name in quoted_names]
    if "" in names:
        raise ValueError("the test's name is empty")
    return [Entry(TORCH7, name, options, reason=reason) for name in names or [""]]


def strip_pattern_anchors(name: str) -> str:
    """Return the exact name that the Lua pattern `^name$` matches. Return any other `name` unchanged."""
    if name.startswith("^") and name.endswith("$"):
        return re.sub(r"%(\W)", r"\1", name[1:-1])
    return name


def _split_arguments_and_reason(text: str, prefix: re.Match[str]) -> tuple[list[str], str]:
    """Return th's arguments and the trailing comment in `text`, whose start matched TH_LINE as `prefix`."""
    if prefix["program"] != "th":
        raise ValueError(f"write plain th here, and choose the program with --th {prefix['program']}")
    arguments = _ARGUMENTS.match(text, prefix.end())
    assert arguments
    if re.search("[\u2013\u2014\u2018\u2019\u201c\u201d]", arguments[0]):
        raise ValueError("typographic quotes or dashes; use the plain ones")
    remainder = text[arguments.end() :]
    suffix = _COMMAND_SUFFIX.fullmatch(remainder)
    if not suffix and remainder[0] in "'\"":
        raise ValueError("a quote is not closed")
    if not suffix:
        raise ValueError(f"cannot understand {remainder!r} after th")
    if re.search(r"\$[\w{(]|`", prefix["env"] + arguments[0]):
        raise ValueError("shell variables are not expanded in a list; write the value out")
    return shlex.split(arguments[0]), (suffix[1] or "").strip()


def _parse_th_arguments(arguments: list[str]) -> tuple[list[str], str]:
    """Return the `-l` libraries and the `-e` code in `arguments`."""
    libraries = []
    statements = []
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        if argument == "-e":
            statements.append(next(remaining_arguments, ""))
        elif argument.startswith("-l"):
            libraries.append(argument[2:] or next(remaining_arguments, ""))
        else:
            raise ValueError(f"cannot understand {argument!r}; a th line takes -l and -e, as in {_EXAMPLE}")
    if len(statements) != 1:
        raise ValueError(f"a th line needs one -e, as in {_EXAMPLE}")
    return libraries, statements[0]
