"""Searching for models, settings and orders, and mixing the best."""

import threading
import time
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
from sklearn.base import clone

from fewbits.density.arrays import Training
from fewbits.density.values import ordering
from fewbits.density.vectors.base import VectorDensity
from fewbits.density.vectors.bayes_net import BayesNet
from fewbits.density.vectors.chain_rule import ChainRuleTable
from fewbits.density.vectors.fvsbn import FVSBN
from fewbits.density.vectors.gradient_based import GradientBasedDensity
from fewbits.density.vectors.made import MADE
from fewbits.density.vectors.mixture import Mixture, mixing_weights
from fewbits.density.vectors.nade import NADE
from fewbits.estimator import options
from fewbits.runtime.errors import InputError, check_amount, check_count
from fewbits.runtime.progress import progress
from fewbits.runtime.threads import map_blocks, thread_count

MOST_MEMBERS = 24
TRIAL_SHARE = 1 / 3  # of the time, at most
MOST_TABLE_BITS, MOST_TREE_VALUES = 16, 4096


@dataclass
class Trial:
    over: threading.Event = field(default_factory=threading.Event)
    model: Any = None
    scores: Any = None  # of the validation rows
    seconds: float = 0.0


def _varied(parent: GradientBasedDensity, generator: np.random.Generator) -> GradientBasedDensity:
    """Half of the time the same settings, since another order is then a good member; otherwise nearby ones."""
    settings = {name: value for name, value in parent.settings_.items() if name in parent.get_params()}
    if generator.random() < 0.6:
        settings["l1"] = float(settings["l1"] * np.exp(generator.normal(0, 0.4)))
        if "dropout" in settings:
            settings["dropout"] = float(np.clip(settings["dropout"] + generator.normal(0, 0.15), 0, 0.8))
    return clone(parent).set_params(**settings)


@options
class AutoDensity(Mixture):
    """Tries models, settings and orders on the validation rows, and mixes the best: `models_`, with `weights_`.

    Parameters
    ----------
    max_seconds
        The time to search for.
    max_models
        The most models to try.
    order
        By default each model has an order of its own, which gives the best likelihood. Or natural, reverse, random,
        or a list of the columns, for all alike.
    device
        cpu, or any PyTorch device.
    verbose
        Show progress on standard error.
    """

    max_seconds: float = 60
    _: KW_ONLY
    max_models: int = 64
    order: Any = None
    device: str = "cpu"
    verbose: bool = False

    def check_options(self) -> None:
        check_amount("max_seconds", self.max_seconds)
        check_count("max_models", self.max_models)

    def _ordering(self, width: int, generator: np.random.Generator) -> np.ndarray:
        return ordering("natural" if self.order is None else self.order, width, generator)

    def _opening(self) -> list[VectorDensity]:
        models: list[VectorDensity] = [BayesNet("chain")] if self.n_values_.max() <= 256 else []
        if self.order is None and self.n_values_.sum() <= MOST_TREE_VALUES:
            models.append(BayesNet("tree"))
        if np.log2(self.n_values_).sum() <= MOST_TABLE_BITS:
            models.append(ChainRuleTable())
        linear = [FVSBN()] if self.n_values_.sum() - len(self.n_values_) <= MOST_TREE_VALUES else []
        return [*models, MADE(), NADE(), *linear, MADE((250,), dropout=0.5)]

    def _next(self, number: int, trials: list[Trial], lag: int, generator: np.random.Generator) -> Any:
        """A trial builds only on those `lag` before it, so the search does not depend on which thread was faster."""
        opening = self._opening()
        if number < len(opening):
            return opening[number].set_params(order=self.order_)
        known = trials[: max(number - lag + 1, 1 + next(i for i, m in enumerate(opening) if isinstance(m, MADE)))]
        for trial in known:
            trial.over.wait()
        if not (parents := [trial for trial in known if isinstance(trial.model, GradientBasedDensity)]):
            return None
        parents.sort(key=lambda trial: -trial.scores.mean())
        model = _varied(parents[min(generator.geometric(0.4), len(parents)) - 1].model, generator)
        if self.order is not None:
            return model
        return model.set_params(order="reverse" if number == len(opening) else "random")

    def _learn(self, data: Training) -> None:
        began, lag = time.monotonic(), max(2, thread_count())
        trials = [Trial() for _ in range(self.max_models)]

        def attempt(part: slice) -> None:
            trial, generator = trials[part.start], np.random.default_rng([data.seed, 3, part.start])
            try:
                model, now = self._next(part.start, trials, lag, generator), time.monotonic()
                left = began + 0.98 * self.max_seconds - now
                typical = np.median([t.seconds for t in trials if isinstance(t.model, GradientBasedDensity)] or [0])
                if model is None or (part.start and left <= typical / 3):
                    return
                if isinstance(model, GradientBasedDensity):
                    limit = max(min(left, TRIAL_SHARE * self.max_seconds), 1e-3)
                    model.set_params(max_seconds=limit, device=self.device)
                model.learn_from(replace(data, seed=int(generator.integers(2**31)), checkpoint=None), self.n_values_)
                trial.scores, trial.seconds = model.log_probability(data.valid), time.monotonic() - now
                trial.model = model
                update(min(1, max((time.monotonic() - began) / self.max_seconds, part.stop / len(trials))))
            finally:
                trial.over.set()

        with progress("Searching", self.verbose) as update:
            map_blocks(attempt, len(trials), 1)
        done = [trial for trial in trials if trial.model is not None]
        weights = mixing_weights(np.array([trial.scores for trial in done]), MOST_MEMBERS)
        self.models_, self.weights_ = (
            [trial.model for trial, weight in zip(done, weights) if weight],
            weights[weights > 0],
        )
        self.history_ = [
            {"model": type(t.model).__name__, "seconds": t.seconds, "valid_loss": -float(t.scores.mean()), "weight": w}  # type: ignore[dict-item]
            for t, w in zip(done, weights.tolist())
        ]
        if len(self.models_) == 1:
            self.order_ = self.models_[0].order_

    def contents(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        facts, arrays = super().contents()
        members = [model.contents() for model in self.models_]
        facts["fitted"]["models_"] = [own for own, _ in members]
        for number, (_, own_arrays) in enumerate(members):
            arrays |= {f"member_{number}_.{name}": array for name, array in own_arrays.items()}
        return facts, arrays

    def _check_restored(self) -> None:
        classes = {kind.__name__: kind for kind in (BayesNet, ChainRuleTable, FVSBN, NADE, MADE)}
        stored: Any = self.models_
        try:
            self.models_ = [
                classes[facts["class"]].restore(f"member {number}", facts, vars(self).pop(f"member_{number}_"))  # type: ignore[attr-defined]
                for number, facts in enumerate(stored)
            ]
        except KeyError as error:
            raise InputError(f"it lacks {error}") from error
        super()._check_restored()
