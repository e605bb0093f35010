"""Options are declared once, in Python; a command takes their names, types, defaults and help from there."""

import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Annotated

import docstring_parser
from cyclopts import Parameter

from fewbits.io.arrays import CsvOptions
from fewbits.runtime.errors import InputError

FLAGS = {
    "k": ["-k", "--k"],
    "n_components": ["--components", "--n-components"],
    "random_state": ["--random-state", "--seed"],
}
MOST_LISTED = 2**26
Command = Callable[..., None]
Overwrite = Annotated[bool, Parameter(help="Replace the output if it exists.")]
Quiet = Annotated[bool, Parameter(help="Show no progress.")]
Lines = Annotated[bool, Parameter(help="For text: each line that is not blank is an item. The model remembers it.")]
Key = Annotated[str | None, Parameter(help="Which array of a .npz file to read.")]


@Parameter(name="*")
@dataclass
class CsvReading(CsvOptions):
    __doc__ = CsvOptions.__doc__

    header: Annotated[bool | None, Parameter(negative="--no-header")] = None


@Parameter(name="*")
@dataclass
class Reading(CsvReading):
    __doc__ = CsvOptions.__doc__

    day_first: Annotated[
        bool | None,
        Parameter(
            negative="--no-day-first", help="For tables: whether 01/02/2024 is in February, if no date shows it."
        ),
    ] = None
    missing: Annotated[
        list[str] | None,
        Parameter(help="For tables: a marker of missing cells, such as -200. Repeat for more."),
    ] = None


def pairs(option: str, texts: list[str]) -> dict[str, str]:
    if wrong := [text for text in texts if "=" not in text]:
        raise InputError(f"--{option} takes a column's name, = and a value, not {wrong[0]!r}.")
    return {name: value for name, _, value in (text.partition("=") for text in texts)}


def numbers(option: str, text: str) -> list[int]:
    """Such as 1,5-8."""
    if not re.fullmatch(r"\d{1,18}(-\d{1,18})?(,\d{1,18}(-\d{1,18})?)*", text := text.replace(" ", "")):
        raise InputError(f"{option} must be a whole number, or a list such as 1,5-8, not {text!r}.")
    spans = [range(int(part.split("-")[0]), int(part.split("-")[-1]) + 1) for part in text.split(",")]
    if not all(spans) or sum(map(len, spans)) > MOST_LISTED or (option != "pages" and re.search(r",0\d", text)):
        raise InputError(f"{option} cannot be {text}. Write rising ranges, and numbers without thousands marks.")
    return [number for span in spans for number in span]


def options_of(
    *sources: Callable[..., object], skip: Collection[str] = (), **overrides: object
) -> Callable[[Command], Command]:
    """Give a command's **options the optional parameters of `sources`. `overrides` are narrower types for some."""

    def decorate(command: Command) -> Command:
        declared = inspect.signature(command).parameters
        parameters = {name: p for name, p in declared.items() if p.kind != p.VAR_KEYWORD}
        for source in sources:
            helps = {
                entry.arg_name: " ".join((entry.description or "").split())
                for owner in reversed(source.__mro__ if isinstance(source, type) else [source])
                for entry in docstring_parser.parse(inspect.getdoc(owner), docstring_parser.Style.NUMPYDOC).params
            }
            for name, p in inspect.signature(source).parameters.items():
                if p.default is not p.empty and name not in (*parameters, *skip, "verbose"):
                    can_be_off = p.default is True or p.annotation == bool | None
                    negative = "--no-" + name.replace("_", "-") if can_be_off else ()
                    described = Parameter(FLAGS.get(name), help=helps[name], negative=negative)
                    if overrides.get(name) == str | None and p.default is not None:  # as the user would type it
                        p = p.replace(default=str(p.default).strip("(,)"))
                    parameters[name] = p.replace(
                        kind=p.KEYWORD_ONLY, annotation=Annotated[overrides.get(name, p.annotation), described]
                    )
        command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        command.__annotations__ = {name: p.annotation for name, p in parameters.items()}
        return command

    return decorate
