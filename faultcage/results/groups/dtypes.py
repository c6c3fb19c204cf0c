"""The many spellings of a data type."""

import re
from functools import lru_cache

_SIZED_NAMES = (
    r"(?:float8|fp8|f8)_?e\dm\d[a-z0-9]*(?:_[bf]n?[a-z0-9]*)?|(?:b?float|fp|bf|u?int|complex)(?:4|8|16|32|64|128|256)"
)
_SHORT_NAMES = "f16|f32|f64|c64|c128"
_TORCH_NAMES = "Half|Float|Double|Byte|Char|Short|Int|Long"
#: In a test's name, where it may be one part of a camel-case word.
IN_NAME = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
    rf"(?:(?i:{_SIZED_NAMES}|bool)(?![a-z\d])"
    rf"|(?<![A-Za-z\d])(?:{_SHORT_NAMES})(?![A-Za-z\d])"
    rf"|(?<=[a-z\d_])(?:{_TORCH_NAMES})(?=Tensor\b|$))"
)
#: In a message, where it is a word, with or without its module or a prefix such as `DT_`.
IN_MESSAGE = re.compile(
    r"(?<![\w.])(?:\w+(?:\.|::)){0,3}(?:[A-Z]+_|k|Cuda|__(?:nv_)?)?"
    rf"((?i:{_SIZED_NAMES}|{_SHORT_NAMES}|[su](?:8|16|32|64)|(?:datetime|timedelta)64|(?<=dtype )object"
    r"|half|bool|complex(?:half|float|double)?|float|double(?! free))"
    rf"|{_TORCH_NAMES})(?:_t|Tensor)?\b"
)
_NUMPY_NAMES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "byte": "uint8",
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "complexhalf": "complex32",
    "complexfloat": "complex64",
    "complexdouble": "complex128",
}
_SIZED_NAME = re.compile(r"([a-z]+)\d+")
_NUMPY_PREFIXES = {"f": "float", "fp": "float", "bf": "bfloat", "s": "int", "u": "uint"}


def is_torch_name(spelling: str) -> bool:
    """Return True if `spelling` is a Torch scalar type, such as `Half`."""
    return spelling in _TORCH_NAMES.split("|")


@lru_cache(maxsize=1024)
def get_dtype_family(spelling: str) -> str:
    """Return NumPy's name for the dtype `spelling`.

    The float8 formats have one name, as do the complex types, since hardware lacks them together.
    """
    name = get_dtype_name(spelling)
    if name.startswith("c"):
        return "complex"
    if sized_name := _SIZED_NAME.match(name):
        return sized_name[0]
    return name


def get_dtype_name(spelling: str) -> str:
    """Return NumPy's name for the dtype `spelling`, with the suffix of a float8 format if it has one."""
    spelling = spelling.lower()
    if sized_name := _SIZED_NAME.match(spelling):
        prefix = sized_name[1]
        return _NUMPY_PREFIXES.get(prefix, prefix) + spelling.removeprefix(prefix)
    return _NUMPY_NAMES.get(spelling, spelling)
