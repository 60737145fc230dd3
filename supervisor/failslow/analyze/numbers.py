"""Reads numbers as spreadsheets write them: 1234.5, 1,234.5, 1.234,5 or 1 234,5."""

import math
import re
from collections.abc import Iterable

from failslow.analyze.text import as_ascii

_PADDING = re.compile(r"""[\s'’"=]""")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_FORMS = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}(\{group}\d{{2,3}})*\{group}\d{{3}})(\{mark}\d*)?(e[-+]?\d+)?",
        re.IGNORECASE,
    )
    for mark, group in (".,", ",.")
}


def _bare(text: str) -> str:
    return _PADDING.sub("", as_ascii(text)).replace("−", "-")


def is_ambiguous(text: str) -> bool:
    """Whether its one mark could be a decimal point or could group thousands, as in 1.234."""
    return bool(_EITHER.fullmatch(_bare(text)))


def parse(text: str, decimal_mark: str) -> float:
    """The value, or NaN if the text is no number written with this decimal mark."""
    if decimal_mark == "." or "." not in text:
        try:
            return float(text if decimal_mark == "." else text.replace(",", "."))
        except ValueError:
            pass
    text = _bare(text)
    if not _FORMS[decimal_mark].fullmatch(text):
        return math.nan
    try:
        return float(text.replace("," if decimal_mark == "." else ".", "").replace(",", "."))
    except ValueError:
        return math.nan


def parse_whole(text: str) -> float:
    """A count, in which 1.234 and 1,234 can only be thousands. NaN if it is none."""
    if text.isascii() and text.isdigit():
        return float(text) if len(text) < 16 else math.nan
    marks = ".,"
    if is_ambiguous(text):
        marks = "," if "." in text else "."
    for mark in marks:
        value = parse(text, mark)
        if value.is_integer() and 0 <= value < 1e15:
            return value
    return math.nan


def decimal_mark_of(texts: Iterable[str]) -> str | None:
    """The mark that the first telling value uses, or None if none tells."""
    for text in texts:
        fitting = [mark for mark in ".," if not math.isnan(parse(text, mark))]
        if len(fitting) == 1:
            return fitting[0]
    return None
