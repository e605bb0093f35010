"""What every model shares: scikit-learn's conventions, and one file."""

import reprlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Protocol, Self, TypeGuard, dataclass_transform, runtime_checkable

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import fewbits
from fewbits.io.model_files import digest, is_model_file, load_arrays, save_arrays
from fewbits.io.outputs import Json, Location, claim
from fewbits.io.rows import Rows, checked_rows
from fewbits.io.tabular.names import name_key
from fewbits.runtime.errors import InputError, first_line

Seed = int | np.random.Generator | np.random.RandomState | None


@dataclass_transform(field_specifiers=(field,))
def options[T](model_class: type[T]) -> type[T]:
    """Makes a model's annotated fields, and those that it inherits, the parameters of its constructor."""
    return dataclass(model_class, repr=False, eq=False)


def seed_from(random_state: Seed) -> int:
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    try:
        return int(check_random_state(random_state).randint(2**31))
    except ValueError as error:
        raise InputError(f"random_state: {first_line(error)}.") from error


def _is_array(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.dtype != object


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


@runtime_checkable
class _Frame(Protocol):
    """A DataFrame of any library."""

    columns: Collection[object]


def _require_names(frame: _Frame, names: list[str]) -> None:
    given = list(frame.columns)
    if all(isinstance(name, str) for name in given) and list(map(name_key, given)) != list(map(name_key, names)):
        raise InputError(
            f"X has the columns {reprlib.repr(given)}, but the model was fitted on {reprlib.repr(names)}. "
            "Give X[model.column_names()]."
        )


def _all_or_nothing[T](fit: Callable[..., T]) -> Callable[..., T]:
    """A fit that is refused or interrupted leaves the model as it was. Fits replace attributes, and never edit them."""

    @wraps(fit)
    def guarded(self: object, *args: object, **kwargs: object) -> T:
        before = dict(vars(self))
        try:
            return fit(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = before
            raise

    return guarded


class Model(BaseEstimator):
    """A fitted model is its options and the attributes whose names end in an underscore."""

    random_state: Any  # each model declares it as the command line takes it, though it may be a Seed
    history_: list[dict[str, float]]
    trained_on_: Json

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "fit" in vars(cls):
            cls.fit = _all_or_nothing(vars(cls)["fit"])

    def check_options(self) -> None:
        """Raise what `fit` would raise for these options, as far as is known without the data."""

    def _seed(self) -> int:
        return seed_from(self.random_state)

    def _rows(self, X: object, reset: bool = False) -> Rows:
        if not reset:
            check_is_fitted(self)
        rows = checked_rows(X)
        self._check_columns(X, rows, reset)
        return rows

    def column_names(self) -> list[str]:
        """Those of the file or DataFrame that it was fitted on, if that had any."""
        fitted = vars(self)
        return fitted.get("trained_on_", {}).get("names") or list(fitted.get("feature_names_in_", []))

    def _check_columns(self, X: object, rows: Rows, reset: bool = False) -> None:
        checked = X if isinstance(X, _Frame) else rows
        if isinstance(X, _Frame) and not reset and "feature_names_in_" not in vars(self) and self.column_names():
            _require_names(X, self.column_names())  # a command fitted it, so scikit-learn does not know them
            checked = rows
        try:
            validate_data(self, checked, reset=reset, skip_check_array=True)
        except ValueError as error:
            raise InputError(str(error)) from error

    def stored_options(self) -> Json:
        options = self.get_params(deep=False)
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            options["random_state"] = None
        return options

    def _identifying_options(self) -> Json:
        return self.stored_options() | {"verbose": None}

    def _run_identity(self, *data_digests: str) -> str:
        """What a checkpoint must share with the fit that resumes it."""
        return digest([self._identifying_options(), *data_digests])

    def contents(self) -> tuple[Json, dict[str, np.ndarray]]:
        """The facts and arrays of its file. The arrays of a dict `a` are named a.key."""
        fitted = {name: value for name, value in vars(self).items() if _is_fitted_name(name)}
        facts: Json = {"class": type(self).__name__, "options": {}, "fitted": {}}
        arrays = {}
        for group, values in ("options", self.stored_options()), ("fitted", fitted):
            for name, value in values.items():
                if _is_array(value):
                    arrays[name] = value
                elif isinstance(value, dict) and value and all(map(_is_array, value.values())):
                    arrays |= {f"{name}.{key}": array for key, array in value.items()}
                else:
                    facts[group][name] = list(value) if isinstance(value, range) else value
        return facts, arrays

    def save(self, path: Location, *, overwrite: bool = False) -> None:
        """Write one .safetensors file, which `fewbits.load` opens. A failed write leaves an older file as it was.

        Without `overwrite`, only an earlier fewbits model is replaced.
        """
        check_is_fitted(self)
        with claim(path, overwrite=overwrite or is_model_file) as target:
            save_arrays(target, *self.contents())

    @classmethod
    def restore(cls, path: Location, facts: Json, arrays: dict[str, np.ndarray]) -> Self:
        """The model that `save` wrote, from the contents of `path`."""
        try:
            stored = facts["options"] | facts["fitted"]
            for name, array in arrays.items():
                owner, _, key = name.partition(".")
                stored[owner] = {**stored.get(owner, {}), key: array} if key else array
            if "device" in stored:  # the file may have come from another machine
                stored["device"] = "cpu"
            model = cls(**{name: value for name, value in stored.items() if not name.endswith("_")})
            for name in filter(_is_fitted_name, stored):
                setattr(model, name, stored[name])
            if "feature_names_in_" in stored:
                model.feature_names_in_ = np.array(model.feature_names_in_, object)
            model._check_restored()
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"{path} does not hold a whole {cls.__name__} ({first_line(error)}).") from error
        return model

    def _check_restored(self) -> None:
        """Raise unless the attributes fit together. Kernels do not check their bounds."""
        raise NotImplementedError

    def _require_shapes(self, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            if getattr(self, name).shape != shape or not np.isfinite(getattr(self, name)).all():
                raise InputError(f"{name} is not a finite array of shape {shape}")


def load_model(path: Location) -> Any:
    """The model in a file that `save` wrote."""
    facts, arrays = load_arrays(path)
    name = facts.get("class")
    model_class = getattr(fewbits, str(name)) if name in fewbits.__all__ else None
    if not (isinstance(model_class, type) and issubclass(model_class, Model)):
        content = f"a {name}, which this version does not have" if name else "a checkpoint, not a finished model"
        raise InputError(f"{path} holds {content}.")
    return model_class.restore(path, facts, arrays)
