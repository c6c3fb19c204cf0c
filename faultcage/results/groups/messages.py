"""An error message without the parts that vary from one test to the next."""

import re
from functools import lru_cache
from typing import NamedTuple

from faultcage.results.groups import dtypes

MASK = "*"
#: Later words tend to be advice, or a dump of the arguments.
_MAX_WORD_COUNT = 24
_MAX_HEADLINE_LENGTH = 400
#: Says that something is missing from the backend.
UNSUPPORTED = re.compile(
    r"(?i)un(?:supported|implemented)|(?:not|n't) ?(?:yet |currently |been |be )?(?:support|implement|regist|accept)"
    r"|\bno (?:\S+ ){0,3}(?:kernel|implementation|support|rule|lowering)|could not run"
    r"|not (?:found|available) (?:for|on)|could not find an? (?:\w+ )?(?:kernel|implementation)"
    r"|only (?:support|implement)|(?:invalid|unknown|unexpected|unhandled) (?:\w+ )?d?type"
)
#: A library's own status, such as CUBLAS_STATUS_NOT_SUPPORTED or hipErrorInvalidValue.
LIBRARY_STATUS = re.compile(
    r"\b[A-Z]+_(?:STATUS|ERROR|RESULT)_(?!SUCCESS)\w+|\b[a-z]+(?:Error|Status)(?!Success)[A-Z]\w+"
)
#: A sentence of advice, which differs between releases and call sites.
_ADVICE = re.compile(
    r"(?<=[.!;]) +(?:Please|See|If|You|Try|Consider|For|Make sure|Ensure|To|This|Search|Note|Hint|Did you|Use|Set)\b.*"
)
_SENTENCE_END = re.compile(r"(?<=\.) +(?=[A-Z])")
#: A shorter sentence, such as "Operation not supported.", is a heading for the next.
_MIN_SENTENCE_WORD_COUNT = 5
#: The source text of the call that returned an error status. A long message may lack the closing quote.
_QUOTED_CALL = re.compile(r"(?<=calling )`\w+\([^`]*`?")
#: The parameters of a C++ or MLIR type, and the attributes of an operation, nested up to three deep.
_TYPE_PARAMETERS = re.compile(r"(?<=\w)<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*+>)*+>|\{(?:[^{}]|\{[^{}]*\})*+\}")
#: A dtype that is farther than this from the `UNSUPPORTED` phrase describes an argument, and not what is missing.
_MAX_DTYPE_DISTANCE = 60
_NAME = r"""(?:['"`][\w.:-]+['"`]|\b[A-Za-z_][\w.]*\w)"""
_OPERATOR_IDENTIFIER = r"""(?:['"`(\[][\w.:-]+['"`)\]]|\b[A-Za-z_]+[_.\d][\w.]*\w)"""
#: A name that follows one of these is what is missing, and so is the substance of the message.
_SUBJECT_WORDS = (
    *("named", "name", "attribute", "argument", "symbol", "identifier"),
    *("layout", "format", "mode", "option", "feature", "flag", "backend", "platform"),
)
#: As in "no kernel for sort", where even a plain word is an operator's name.
_MISSING_IMPLEMENTATION = (
    r"\bno (?:\w+ )?(?:kernel|implementation|lowering|rule)(?: found| registered| available)? (?:for|of) "
)
_NOT_OPERATORS = (
    *_SUBJECT_WORDS,
    "an",
    "the",
    "this",
    "op",
    "operator",
    "operation",
    "primitive",
    "function",
    "device",
    "type",
    "is",
    "not",
)
_PLAIN_NAME = rf"""(?:['"`][\w.:-]+['"`]|(?!(?:{"|".join(_NOT_OPERATORS)})\b)[a-z][a-z\d]+(?![\w(]|::|\.\w))"""
#: As in "unsupported op: sort", "operator sort is not ..." and "unimplemented primitive in TPU lowering: sort".
_OPERATOR_LABEL = r"\b(?:op|operator|operation|primitive|ufunc)(?: (?:in|for|on) [\w .]{1,50}:|:)? "
#: The contexts in which the wording shows that a name is an operator's.
_OPERATOR = re.compile(
    r"\b[a-z]\w*::[a-z_][\w.:]*"
    rf"|(?i:\b(?:op|operator|operation|primitive|kernel|ufunc|function|custom call to)[ :=]+){_OPERATOR_IDENTIFIER}"
    rf"|(?i:{_MISSING_IMPLEMENTATION}){_PLAIN_NAME}"
    rf"|(?i:{_OPERATOR_LABEL}){_PLAIN_NAME}(?= (?:is|has|does|not|for|on|with)\b|[.,]|$)"
    rf"|(?:^|(?<=: )){_NAME}(?=(?: is| has)? not (?:yet |been )?(?:implemented|supported (?:for|on|in|by))\b)"
    r"|^[A-Za-z_][\w.]*(?=\(\))|^[a-z_][\w.]*(?=:? (?:expects|requires|does not|only|got|takes|received)\b|: )"
)
_OPERATOR_PREFIX = re.compile(
    rf"(?i){_OPERATOR_LABEL}|(?:op|operator|operation|primitive|kernel|ufunc|function|custom call to)[ :=]+"
    rf"|{_MISSING_IMPLEMENTATION}"
)
#: An unquoted name in snake case or camel case, with its arguments if it is called. The first alternative stays.
_IDENTIFIER = re.compile(
    rf"(?P<kept>\b(?:{'|'.join(_SUBJECT_WORDS)})\W{{1,3}}[\w.]+|'\w[\w.]*'|{LIBRARY_STATUS.pattern}|\blib[\w+-]+\.so\b)"
    r"|\b(?:\w+\.)*_*[a-z][a-z\d]*(?:_|[A-Z])[\w*]*(?:\([^()]*\))?"
)
#: The first alternative is what stays: an error's number is its name.
_VARIABLE_VALUE = re.compile(
    r"(?P<kept>(?i:\b(?:code|status|errno|error|xid))[ :=(]{1,3}-?\d{1,6}\b|\blib[\w+-]+\.so\b)"
    r"|(?<![\w.~-])(?:[\w.~-]*(?:/[\w.+@~=-]+(?<!\.so))+/?(?![\w.+@~=-])|[\w.~-]*/(?:[\w.+@~=-]+/)+"
    r"|[\w-]+\.(?:py|lua|c|cc|cpp|cu|cuh|h|hpp)\b)"
    r"|\b\d+[a-z]+_\w+|\b0x[0-9a-fA-F]+|\b(?=[a-f-]*\d)[0-9a-f][0-9a-f-]{6,}\b"
    r"|(?<![A-Za-z\d])\d+(?:\.\d+)*(?:e[-+]?\d+)?(?:x\d+)*(?: ?(?:[kKMGTP]i?B?|B|bytes?|[mun]?s|j|st|nd|rd|th)\b)?"
    r"|\b(?:nan|inf|True|False)\b"
)
_WORD = re.compile(r"[^\W\d]\w*|\d+")
#: Digits inside a name number its instances, as in `layer3`.
_INSTANCE_NUMBER = re.compile(r"(?<=[a-z_])\d+")


class Template(NamedTuple):
    #: The words that remain after masking, without the dtypes.
    words: tuple[str, ...]
    #: The dtypes that the message says are unsupported.
    dtypes: frozenset[str]
    masked_names: tuple[str, ...]
    #: The wording shows that one of `masked_names` is an operator's.
    has_operator: bool


def get_headline(message: str) -> str:
    """Return the first line of `message`, joined with the second if the first ends in a colon."""
    headline, _, remainder = message.strip().partition("\n")
    if headline.rstrip().endswith(":"):
        headline += " " + remainder.strip().partition("\n")[0]
    return headline[:_MAX_HEADLINE_LENGTH].strip()


def create_template(line: str) -> Template:
    """Return the parts of the message `line` that are equal for every test with the same root cause."""
    line = _QUOTED_CALL.sub(MASK, _ADVICE.sub("", line))
    # What follows such a sentence lists the alternatives or gives a workaround.
    first_sentence = _SENTENCE_END.split(line, maxsplit=1)[0]
    if UNSUPPORTED.search(first_sentence) and len(first_sentence.split()) >= _MIN_SENTENCE_WORD_COUNT:
        line = first_sentence
    # Most messages differ only in their numbers, so masking those first makes the cache effective.
    return _mask_names(_VARIABLE_VALUE.sub(lambda match: match["kept"] or MASK, line))


@lru_cache(maxsize=4096)
def _mask_names(line: str) -> Template:
    """Return the template of `line`, whose values are already masked."""
    masked_names = []

    def mask_name(name: str) -> str:
        if dtypes.IN_MESSAGE.fullmatch(name.strip("'\"`()[]")) or name.endswith(".so"):
            return name
        # A kernel's name may be the only part of the message that gives the dtype.
        masked_names.append(dtypes.IN_NAME.sub("", name))
        return " ".join([MASK, *dtypes.IN_NAME.findall(name)])

    def mask_operator(match: re.Match[str]) -> str:
        prefix = _OPERATOR_PREFIX.match(match[0])
        if not prefix or "::" in prefix[0]:
            return mask_name(match[0])
        return prefix[0] + mask_name(match[0].removeprefix(prefix[0]))

    text = _OPERATOR.sub(mask_operator, _TYPE_PARAMETERS.sub(_mask_type_parameters, line))
    has_operator = bool(masked_names)
    text = _IDENTIFIER.sub(lambda match: match["kept"] or mask_name(match[0]), text)
    # Padding keeps the offsets equal to those in `text`.
    text_without_dtypes = dtypes.IN_MESSAGE.sub(lambda match: " " * len(match[0]), text)
    words = list(_WORD.finditer(text_without_dtypes))
    if len(words) > _MAX_WORD_COUNT:
        text = text[: words[_MAX_WORD_COUNT].start()]
    kept_words = " ".join(word[0] for word in words[:_MAX_WORD_COUNT])
    return Template(
        tuple(_INSTANCE_NUMBER.sub("", kept_words).split()),
        _find_unsupported_dtypes(text),
        tuple(masked_names),
        has_operator,
    )


def _mask_type_parameters(match: re.Match[str]) -> str:
    """Return the replacement for a `match` of `_TYPE_PARAMETERS`, which keeps only its dtypes."""
    return f"<{' '.join(dtypes.IN_MESSAGE.findall(match[0]))}>"


def _find_unsupported_dtypes(text: str) -> frozenset[str]:
    """Return the families of the dtypes that `text` says are unsupported."""
    phrases = list(UNSUPPORTED.finditer(text))
    families = set()
    for dtype in dtypes.IN_MESSAGE.finditer(text):
        distances = [max(phrase.start() - dtype.end(), dtype.start() - phrase.end()) for phrase in phrases]
        if any(distance <= _MAX_DTYPE_DISTANCE for distance in distances):
            families.add(dtypes.get_dtype_family(dtype[1]))
    return frozenset(families)
