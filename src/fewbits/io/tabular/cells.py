"""How people spell missing values and numbers in a cell, and how text is kept from being a formula."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    import pandas as pd

type Texts = pa.Array | pd.Series | Sequence[str]

MISSING = ["", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "NaT"]
# In lower case. These mean a missing value among numbers, but may be words among words.
MISSING_NUMBER = sorted({*map(str.lower, MISSING), "none", "-", "--", "–", "—", "."})
BOOLEANS = ["false", "true"]  # in lower case, in the order of their values
UNITS, GAPS = "$€£¥₹%", " \u00a0\u202f'’"


def _number_pattern(point: str, comma: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{comma}{GAPS}][0-9]{{3}})+"
    in_lakhs = rf"[1-9][0-9]?(?:[{comma}][0-9][0-9])+[{comma}][0-9]{{3}}" if comma == "," else grouped
    digits = rf"(?:(?:[0-9]+|{grouped}|{in_lakhs})(?:[{point}][0-9]*)?|[{point}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    before, after = rf"(?:[{UNITS}] ?)?", rf"(?:[{GAPS}]?[{UNITS}])?"
    signed = rf"[-+−]?{before}{digits}{after}|[{UNITS}] ?[-−]{digits}"
    by_accountants = rf"{before}\({before}{digits}{after}\)|{before}{digits}-"
    return f"(?:{signed}|{by_accountants})"


NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}  # by decimal mark
ANY_NUMBER = re.compile("|".join(NUMBERS.values()))


def _trimmed(texts: Texts) -> pa.Array:
    array = texts if isinstance(texts, pa.Array) else pa.array(texts, pa.large_string(), from_pandas=True)
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return pc.utf8_trim_whitespace(array.fill_null(""))


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False, writable=True)


def is_missing_number(texts: Texts) -> np.ndarray:
    return _mask(pc.is_in(pc.ascii_lower(_trimmed(texts)), pa.array(MISSING_NUMBER)))


def boolean_values(texts: Texts) -> np.ndarray:
    """1 for True and 0 for False, in any case, and NaN for other texts."""
    places = pc.index_in(pc.ascii_lower(_trimmed(texts)), pa.array(BOOLEANS))
    return places.cast(pa.float64()).to_numpy(zero_copy_only=False)


def is_number(texts: Texts, mark: str) -> np.ndarray:
    """Which texts are numbers if `mark` is the decimal mark."""
    return _mask(pc.match_substring_regex(_trimmed(texts), f"^{NUMBERS[mark]}$"))


def plain_numbers(texts: Texts, mark: str) -> pa.Array:
    """Each number as a program would write it, with every digit. Other texts become null."""
    texts = _trimmed(texts)
    numbers = pc.if_else(is_number(texts, mark), texts, None)
    numbers = pc.replace_substring_regex(numbers, f"[{UNITS}{GAPS}+){'.,'.replace(mark, '')}]", "")
    numbers = pc.replace_substring_regex(numbers, r"^[(−](.*)|^(.*)-$", r"-\1\2")
    return pc.replace_substring(numbers, mark, ".")


def to_numbers(texts: Texts, mark: str) -> np.ndarray:
    """As float64, with NaN for each text that is not a number."""
    return plain_numbers(texts, mark).cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)


def inert[T](cell: T) -> T | str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) and not ANY_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
