"""The one error that users are meant to see, and the checks of options that raise it."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class InputError(ValueError):
    """Bad data, file or option. The message names the place, the cause and the way out."""


def check_count(name: str, value: object, least: int = 1, optional: bool = False, most: int = 2**62) -> None:
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if int(value) > most:
        raise InputError(f"{name} must be at most {most:,}, not {value:,}.")


def check_amount(name: str, value: object, zero: bool = False, optional: bool = False) -> None:
    if optional and value is None:
        return
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf or (float(value) == 0 and not zero):
        raise InputError(f"{name} must be a finite number {'of at least' if zero else 'above'} 0, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def first_line(error: BaseException) -> str:
    """Another library's reason, cut to fit inside one of our messages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
