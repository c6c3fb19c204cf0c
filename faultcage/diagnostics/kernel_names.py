"""Finding the name of the faulting kernel in a test's output."""

import os
import re

from faultcage.util.text import strip_ansi_escapes

_MAX_NAME_LENGTH = 300
#: How far back a device assertion's line is searched. C++ names with their template arguments are long.
_MAX_LINE_LENGTH = 8000
_DEVICE_ASSERTION = re.compile(r": (?:block: \[\d+,|global id: \[\d+,|Device-side assertion )")
#: The file and the function that precede a device assertion on its line.
_ASSERTION_LOCATION = re.compile(r"(?<!\S)(\S+?):\d+: (.+)")
#: The only group of each pattern is the name. The first pattern that matches is used.
_KERNEL_NAME_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"Name of kernel launched that led to failure = (.+)",  # PyTorch
        r"faulting addr: \w+, kernel: (.+)\]",  # ROCm
        r"Kernel Name: (\S+)",  # ROCm, as it aborts a queue
        r"fault kernel_name=([^,\s]+)",  # Ascend
        r" of size \d+ at kernel <(.+)> LID",  # SYCL's sanitizer
        # The innermost frame that is not the sanitizer's own.
        r"ERROR: AddressSanitizer: (?:.*\n){1,12}? *#\d+ \w+ in (?!__interceptor|__asan|mem(?:cpy|set|move)\b)"
        r"(.+?)(?: at)? (?:\S+:\d+|\(\S+\+0x\w+\))",
    )
]


def find_kernel_name(output: str) -> str:
    """Return the kernel that a fault message in `output` names, or an empty string."""
    text = strip_ansi_escapes(output).replace("\r\n", "\n")
    names = (match[1] for pattern in _KERNEL_NAME_PATTERNS if (match := pattern.search(text)))
    name = next(names, "") or _find_asserting_function(text)
    if name.strip("<>") in ("unknown", "??"):
        return ""
    return shorten_function_name(name)


def shorten_function_name(signature: str) -> str:
    """Return the C++ `signature` without return type and parameters. Its template arguments stay."""
    name = signature.partition(" [with ")[0].strip().removeprefix("void ").removesuffix(" const")
    if name.endswith(")") and not name.endswith("operator()"):
        name = _remove_parameter_list(name)
    return name[:_MAX_NAME_LENGTH]


def _remove_parameter_list(name: str) -> str:
    """Return `name` up to the parenthesis that its last character closes."""
    depth = 0
    for index in reversed(range(len(name))):
        if name[index] == ")":
            depth += 1
        elif name[index] == "(":
            depth -= 1
        if depth == 0:
            return name[:index]
    return name


def _find_asserting_function(text: str) -> str:
    """Return the function of the first device assertion in `text`, or an empty string."""
    assertion = _DEVICE_ASSERTION.search(text)
    if not assertion:
        return ""
    search_start = max(0, assertion.start() - _MAX_LINE_LENGTH)
    line = text[search_start : assertion.start()].rpartition("\n")[2]
    location = _ASSERTION_LOCATION.search(line)
    if not location:
        return ""
    file_name, function_name = location.groups()
    if function_name == "operator()":  # Every lambda has this name, so only the file distinguishes them.
        return f"operator() in {os.path.basename(file_name)}"
    return function_name
