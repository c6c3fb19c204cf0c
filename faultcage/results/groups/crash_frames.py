"""Finding in a log the frame in which a process crashed."""

import re
from collections.abc import Iterable

from faultcage.results.groups.stacks import format_python_frame

#: A frame as the supervisor, gdb and the sanitizers print it.
_NATIVE_FRAME = re.compile(r"^ *#\d+ +(?:0x[0-9a-f]+ )?(?:in )?(?!.*\blibc\.so)(.*)", re.MULTILINE)
#: A frame of the C stack that faulthandler prints since Python 3.14. Only exported functions have names there.
_FAULTHANDLER_NATIVE_FRAME = re.compile(r'^  Binary file "(?!.*\blibc\.so).*", at (\w+)\+0x', re.MULTILINE)
_FAULTHANDLER_PYTHON_FRAME = re.compile(
    r'Current thread .*\(most recent call first\):\n  File "(.*)", line \d+ in (.*)'
)
#: Frames that report a crash or are called from anywhere, and so do not locate its cause.
_RUNTIME_FUNCTION = re.compile(
    r"$|_[_d]|[?]|0x|std::|faulthandler_|_Py_(?:Dump|write)"
    r"|(?:write|abort|raise|gsignal|kill|pthread_kill|mem(?:cpy|move|set)|free)$"
)
#: Frames from which on the stack belongs to the Python interpreter or to the test itself.
_CALLER_FUNCTION = re.compile(r"_?Py|ffi_call|os_(?:abort|kill)|signal_raise|cfunction_|.*::TestBody$")
#: An optimizing compiler adds these to the parts and copies of a function.
_CLONE_SUFFIX = re.compile(r"\.(?:cold|isra|part|constprop|lto_priv)\b.*")
_MANGLED_NAME_PREFIX = re.compile(r"_Z(?:L|N[KVr]*)?(St)?")


def find_crash_frame(log: str) -> str:
    """Return the frame in which a process crashed; empty if `log` has no stack, or the frame is the test's own.

    A native frame takes precedence over a Python frame, since one line of Python can call many kernels.
    """
    native_function = _find_innermost_function(map(strip_signature, _NATIVE_FRAME.findall(log)))
    if not native_function:
        native_function = _find_innermost_function(map(_demangle_name, _FAULTHANDLER_NATIVE_FRAME.findall(log)))
    if native_function:
        return native_function
    if python_frame := _FAULTHANDLER_PYTHON_FRAME.search(log):
        return format_python_frame(*python_frame.groups())
    return ""


def strip_signature(function: str) -> str:
    """Return the name of `function` without its return type, template arguments, parameters and source location."""
    function = function.replace("(anonymous namespace)::", "")
    type_and_name = re.split(r" ?[<(]| (?:at|in) | /", function)[0]
    return _CLONE_SUFFIX.sub("", type_and_name.rpartition(" ")[2])


def _find_innermost_function(functions: Iterable[str]) -> str:
    """Return the first of `functions` that belongs to the code under test; empty if there is none."""
    for function in functions:
        if _RUNTIME_FUNCTION.match(function):
            continue
        if _CALLER_FUNCTION.match(function):
            return ""
        return function
    return ""


def _demangle_name(symbol: str) -> str:
    """Return the qualified name in the C++ `symbol`, as `strip_signature` gives it. A C symbol is unchanged."""
    prefix = _MANGLED_NAME_PREFIX.match(symbol)
    if not prefix:
        return symbol
    components = []
    if prefix[1]:
        components.append("std")
    remainder = symbol[prefix.end() :]
    while length := re.match(r"\d{1,4}", remainder):
        end = length.end() + int(length[0])
        components.append(remainder[length.end() : end])
        remainder = remainder[end:]
        # Outside a nested name, the parameter types follow the first component.
        if "N" not in prefix[0]:
            break
    return "::".join(components)
