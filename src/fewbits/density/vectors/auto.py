"""Searching for models, settings and orders, and mixing the best."""

import threading
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np
from sklearn.base import clone

from fewbits.density.arrays import TrainingData
from fewbits.density.values import Order, ordering
from fewbits.density.vectors.base import VectorDensity
from fewbits.density.vectors.bayes_net import BayesNet
from fewbits.density.vectors.chain_rule import ChainRuleTable
from fewbits.density.vectors.fvsbn import FVSBN
from fewbits.density.vectors.gradient_based import GradientBasedDensity
from fewbits.density.vectors.made import MADE
from fewbits.density.vectors.mixture import Mixture, mixing_weights
from fewbits.density.vectors.nade import NADE
from fewbits.estimator import options
from fewbits.runtime import clock
from fewbits.runtime.errors import InputError, check_amount, check_count
from fewbits.runtime.progress import progress
from fewbits.runtime.threads import map_blocks

MAX_MEMBERS = 24
TRIAL_SHARE = 1 / 3  # of the time, at most
MAX_TABLE_BITS, MAX_TREE_VALUES = 16, 4096
LAG = 4  # a trial builds only on those this far before it, so the search does not depend on the threads


class Result(NamedTuple):
    model: VectorDensity
    scores: np.ndarray  # of the validation rows
    seconds: float


@dataclass
class Trial:
    is_over: threading.Event = field(default_factory=threading.Event)
    result: Result | None = None


def _network_results(trials: list[Trial]) -> list[Result]:
    results = [trial.result for trial in trials if trial.result is not None]
    return [result for result in results if isinstance(result.model, GradientBasedDensity)]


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
    order: Order | None = None  # type: ignore[assignment]
    device: str = "cpu"
    verbose: bool = False

    def check_options(self) -> None:
        check_amount("max_seconds", self.max_seconds)
        check_count("max_models", self.max_models)

    def _ordering(self, width: int, generator: np.random.Generator) -> np.ndarray:
        return ordering("natural" if self.order is None else self.order, width, generator)

    def _opening(self) -> list[VectorDensity]:
        models: list[VectorDensity] = [BayesNet("chain")] if self.n_values_.max() <= 256 else []
        if self.order is None and self.n_values_.sum() <= MAX_TREE_VALUES:
            models.append(BayesNet("tree"))
        if np.log2(self.n_values_).sum() <= MAX_TABLE_BITS:
            models.append(ChainRuleTable())
        linear = [FVSBN()] if self.n_values_.sum() - len(self.n_values_) <= MAX_TREE_VALUES else []
        return [*models, MADE(), NADE(), *linear, MADE((250,), dropout=0.5)]

    def _candidate(self, number: int, trials: list[Trial], generator: np.random.Generator) -> VectorDensity | None:
        opening = self._opening()
        if number < len(opening):
            return opening[number].set_params(order=self.order_)
        first_nade = [type(model) for model in opening].index(NADE)
        earlier = trials[: max(number - LAG, first_nade) + 1]
        for trial in earlier:
            trial.is_over.wait()
        parents = sorted(_network_results(earlier), key=lambda result: -result.scores.mean())
        if not parents:
            return None
        rank = min(generator.geometric(0.4), len(parents)) - 1
        model = _varied(cast(GradientBasedDensity, parents[rank].model), generator)
        if self.order is not None:
            return model
        return model.set_params(order="reverse" if number == len(opening) else "random")

    def _attempt(self, number: int, trials: list[Trial], data: TrainingData, deadline: float) -> Result | None:
        generator = np.random.default_rng([data.seed, 3, number])
        model = self._candidate(number, trials, generator)
        began = clock.now()
        typical_seconds = np.median([result.seconds for result in _network_results(trials)] or [0])
        if model is None or (number and deadline - began <= typical_seconds / 3):
            return None
        if isinstance(model, GradientBasedDensity):
            limit = min(deadline - began, TRIAL_SHARE * self.max_seconds)
            model.set_params(max_seconds=max(limit, 1e-3), device=self.device)
        model.fit_split(replace(data, seed=int(generator.integers(2**31)), checkpoint=None), self.n_values_)
        return Result(model, model.log_probability(data.valid), clock.now() - began)

    def _learn(self, data: TrainingData) -> None:
        began = clock.now()
        trials = [Trial() for _ in range(self.max_models)]

        def run(block: slice) -> None:
            trial = trials[block.start]
            try:
                trial.result = self._attempt(block.start, trials, data, began + 0.98 * self.max_seconds)
                update(min(1, max((clock.now() - began) / self.max_seconds, block.stop / len(trials))))
            finally:
                trial.is_over.set()

        with progress("Searching", self.verbose) as update:
            map_blocks(run, len(trials), 1)
        results = [trial.result for trial in trials if trial.result is not None]
        weights = mixing_weights(np.array([result.scores for result in results]), MAX_MEMBERS)
        self.models_ = [result.model for result, weight in zip(results, weights) if weight]
        self.weights_ = weights[weights > 0]
        self.history_ = [
            {"model": type(model).__name__, "seconds": seconds, "valid_loss": -float(scores.mean()), "weight": weight}  # type: ignore[dict-item]
            for (model, scores, seconds), weight in zip(results, weights.tolist())
        ]
        if len(self.models_) == 1:
            self.order_ = self.models_[0].order_

    def contents(self) -> tuple[dict, dict[str, np.ndarray]]:
        facts, arrays = super().contents()
        members = [model.contents() for model in self.models_]
        facts["fitted"]["models_"] = [member_facts for member_facts, _ in members]
        for number, (_, member_arrays) in enumerate(members):
            arrays |= {f"member_{number}_.{name}": array for name, array in member_arrays.items()}
        return facts, arrays

    def _check_restored(self) -> None:
        classes = {kind.__name__: kind for kind in (BayesNet, ChainRuleTable, FVSBN, NADE, MADE)}
        stored = cast(list[dict], self.models_)
        try:
            self.models_ = [
                classes[facts["class"]].restore(f"member {number}", facts, vars(self).pop(f"member_{number}_"))  # type: ignore[attr-defined]
                for number, facts in enumerate(stored)
            ]
        except KeyError as error:
            raise InputError(f"it lacks {error}") from error
        super()._check_restored()
