"""The contract for text and integer sequences. A subclass gives network(ids, cache), which returns logits."""

from collections.abc import Iterator
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fewbits.density.calibration import p_values_among
from fewbits.density.sequences.generation import generate
from fewbits.density.sequences.vocabulary import Vocabulary, learn_vocabulary
from fewbits.density.sequences.windows import (
    HELD_SHARE,
    IGNORED,
    MANY_ITEMS,
    MOST_HELD,
    Windows,
    as_sequences,
    set_aside,
)
from fewbits.density.torch_density import TorchDensity
from fewbits.density.values import MISSING, MOST_VALUES
from fewbits.density.walk import Stepper
from fewbits.estimator import options
from fewbits.io.model_files import digest
from fewbits.io.outputs import Location
from fewbits.runtime.errors import InputError, check_count
from fewbits.runtime.threads import blocks
from fewbits.training import ranks

SCORED_TOKENS, SCORED_LENGTH = 4096, 256  # in one pass
PIECE = 256  # long texts are calibrated in pieces of up to this length
USUAL_LENGTH = 500
FULL_BATCH_SECONDS = 150


@options
class SequenceDensity(TorchDensity):
    """X is a string, a list of strings, or one or more sequences of whole numbers.

    Parameters
    ----------
    subwords
        For text: learn a vocabulary of this size. By default a token is a character.
    context
        Tokens in a training window.
    dropout
        The share of activations dropped in training.
    n_values
        For integer sequences: values run from 0 to below this. By default the largest value seen, plus 1.
    """

    _: KW_ONLY
    subwords: int | None = None
    context: int = 128
    dropout: float = 0.0
    n_values: int | None = None
    _batch_tokens: ClassVar[int]
    _max_default_epochs = 10

    def check_options(self) -> None:
        super().check_options()
        for name in "subwords", "n_values":
            check_count(name, getattr(self, name), optional=True, most=MOST_VALUES)
        check_count("context", self.context)

    @property
    def start_token(self) -> int:
        """It comes before every sequence. If `ends_`, it is also the last token of each."""
        return self.n_values_

    def _layer_sizes(self) -> tuple[int, int]:
        return self.n_values_ + 1, self.n_values_ + self.ends_

    def _sequences(self, X: Any, holes: bool = False, fitted: bool = True) -> tuple[list, bool]:
        if fitted:
            self._require_fit()
        items, alone = as_sequences(X, self.n_values_, holes)
        if isinstance(items[0], str) != (self.vocabulary_ is not None):
            raise InputError(
                f"this model was fitted on {'text' if self.vocabulary_ else 'numbers'}, and X is not that."
            )
        return items, alone

    def _tokens(self, item: Any, ended: bool) -> np.ndarray:
        ids = self.vocabulary.encode(item)[0] if isinstance(item, str) else item
        return np.append(ids, self.start_token) if ended else ids

    def fit(self, X: Any, y: None = None, X_valid: Any = None, checkpoint: Location | None = None) -> Self:
        """Learn from X. A twentieth is set aside for validation and another for `p_values`; or X_valid is halved.

        Twenty sequences or more are modelled as whole items, with their ends. Fewer are long texts, with no end.
        """
        self.check_options()
        self.__dict__.pop("calibration_", None)
        items, seed = as_sequences(X, self.n_values or MOST_VALUES)[0], self._resumable_seed(checkpoint)
        is_text, lengths, generator = isinstance(items[0], str), list(map(len, items)), np.random.default_rng(seed)
        if not sum(lengths):
            raise InputError("X is empty.")
        if (self.n_values if is_text else self.subwords) is not None:
            raise InputError("subwords is for text, and n_values for integer sequences.")
        self.items_ = len(items) >= MANY_ITEMS
        self.ends_ = self.items_ and (is_text or len(set(lengths)) > 1)
        self.length_ = max(lengths) if self.items_ else USUAL_LENGTH
        train, valid, calibration = (
            set_aside(items, HELD_SHARE, MOST_HELD, generator) if X_valid is None else (items, [], [])
        )
        self.vocabulary_ = learn_vocabulary(train, self.subwords) if is_text else None
        self.n_values_ = self.n_values or MOST_VALUES
        if X_valid is not None:
            others = self._sequences(X_valid, fitted=False)[0]
            half = len(others) // 2 if self.items_ else 0
            valid, calibration = (
                (others[half:], others[:half]) if self.items_ else set_aside(others, 0.5, MOST_HELD, generator)[1:]
            )
        if self.vocabulary_ is not None:
            self.vocabulary = Vocabulary(**self.vocabulary_)
            self.n_values_ = len(self.vocabulary.pieces)
        elif self.n_values is None:
            self.n_values_ = max(2, *(int(item.max(initial=0)) + 1 for item in (*train, *valid, *calibration)))
        self._learn(train, valid if sum(map(len, valid)) else train, seed, checkpoint)
        self._calibrate(calibration)
        self.trained_on_ = {
            "sequences": len(items),
            "length": sum(map(len, train)),
            "calibration_rows": len(self.calibration_),
        }
        return self

    def _learn(self, train: list, valid: list, seed: int, checkpoint: Location | None) -> None:
        windows, held = (
            Windows([self._tokens(item, self.ends_) for item in part], self.start_token, self.context, not self.items_)
            for part in (train, valid)
        )

        def total(inputs: np.ndarray, targets: np.ndarray) -> Tensor:
            logits = self._module(self._tensor(inputs))
            return cross_entropy(logits.flatten(0, 1), self._tensor(targets).flatten(), reduction="sum")

        def loss(batch: np.ndarray, seed: int) -> Tensor:
            (inputs, targets), (own, weight) = windows.batch(batch, seed), ranks.share_of(len(batch))
            return total(inputs[own], targets[own]) * (weight / int(np.sum(targets != IGNORED)))

        @torch.no_grad()
        def validate() -> float:
            batches = [held.batch(np.arange(len(held))[part]) for part in blocks(len(held), batch_size)]
            return float(sum(total(*batch) for batch in batches)) / sum(int(np.sum(b[1] != IGNORED)) for b in batches)

        usual = self._batch_tokens * (1 if self._device() == "cpu" else 4) * len(windows) // len(windows.tokens)
        if self.max_seconds and self._device() == "cpu":  # a short run needs many steps more than it needs exact ones
            usual = int(usual * np.clip((self.max_seconds / FULL_BATCH_SECONDS) ** 0.5, 0.25, 1))
        batch_size = self.batch_size or max(1, min(usual, max(4, len(windows) // 16)))
        self.history_ = self._train(
            np.arange(len(windows)),
            batch_size,
            loss,
            validate,
            seed,
            checkpoint,
            lambda: digest(None, {"train": windows.tokens, "valid": held.tokens}),
        )

    def _passes(self, inputs: np.ndarray, cache: list) -> Iterator[tuple[slice, Tensor]]:
        """The logits after each input, a stretch at a time."""
        network = self.network
        for part in blocks(inputs.shape[1], SCORED_LENGTH):
            with torch.no_grad():
                logits = network(self._tensor(inputs[:, part]), cache)
            yield part, logits

    def _token_surprises(self, sequences: list[np.ndarray]) -> list[np.ndarray]:
        found, waiting = [np.empty(0)] * len(sequences), sorted(range(len(sequences)), key=lambda n: len(sequences[n]))
        while waiting and (longest := len(sequences[waiting[-1]])):
            group = waiting[-max(1, SCORED_TOKENS // min(longest, SCORED_LENGTH)) :]
            group = [n for n in group if 2 * len(sequences[n]) > longest]  # little is spent on padding
            del waiting[-len(group) :]
            ids, costs = np.zeros((len(group), longest + 1), np.int32), np.empty((len(group), longest))
            for row, n in zip(ids, group):
                row[0], row[1 : len(sequences[n]) + 1] = self.start_token, sequences[n]
            for part, logits in self._passes(ids[:, :-1], []):
                targets = self._tensor(ids[:, 1:][:, part]).flatten()
                costs[:, part] = (
                    cross_entropy(logits.flatten(0, 1), targets, reduction="none").view(len(group), -1).cpu()
                )
            for own, n in zip(costs, group):
                found[n] = own[: len(sequences[n])]
        return found

    def _surprises(self, items: list) -> tuple[list[np.ndarray], np.ndarray]:
        """The cost of each character or value, and of each whole item. An end's cost goes to the value before it."""
        encoded = [self.vocabulary.encode(item) if isinstance(item, str) else (item, None) for item in items]
        costs, found = self._token_surprises([self._tokens(ids, self.ends_) for ids, _ in encoded]), []
        for item, (ids, spans), own in zip(items, encoded, costs):
            each = own[: len(ids)].copy()
            if spans is not None:  # a subword's cost is shared among its characters, and a character's bytes add up
                sizes = spans[:, 1] - spans[:, 0]
                places = np.arange(sizes.sum()) + (spans[:, 1] - sizes.cumsum()).repeat(sizes)
                each = np.bincount(places, (each / sizes).repeat(sizes), len(item)).astype(float)
            each[-1:] += own[len(ids) :].sum()
            found.append(each)
        return found, np.array([own.sum() for own in costs])

    def score_samples(self, X: Any) -> np.ndarray:
        """log p of each text or sequence, in nats."""
        return -self._surprises(self._sequences(X)[0])[1]

    def surprise(self, X: Any) -> Any:
        """−log p of each character or value given the earlier ones: an array, or for several items a list of them."""
        items, alone = self._sequences(X)
        found = self._surprises(items)[0]
        return found[0] if alone else np.array(found) if getattr(X, "ndim", 0) == 2 else found

    def _calibrate(self, items: list) -> None:
        if self.items_:
            self.calibration_ = np.sort(-self._surprises(items)[1] / [len(item) + 1 for item in items])
        else:
            size = int(np.clip(sum(map(len, items)) // 100, 4, PIECE))
            pieces = [item[start : start + size] for item in items for start in range(0, len(item) - size + 1, size)]
            self.calibration_ = -np.reshape(self._surprises(pieces)[0], (-1, size)).cumsum(axis=1).astype(np.float32)

    def calibrate(self, X: Any) -> Self:
        """Base `p_values` on X instead. It must be ordinary, and have played no part in `fit`."""
        self._calibrate(self._sequences(X)[0])
        return self

    def p_values(self, X: Any) -> np.ndarray:
        """Small for sequences that are unlikely for their length.

        With a model of long text, each piece is compared with held-out pieces of its length. Twice the mean of the
        pieces' p-values is a p-value, however they depend on one another.
        """
        items = self._sequences(X)[0]
        if self.items_:
            return p_values_among(self.calibration_, -self._surprises(items)[1] / [len(item) + 1 for item in items])
        size, known = self.calibration_.shape[1], np.sort(self.calibration_, axis=0)
        pieces = [(n, item[part]) for n, item in enumerate(items) for part in blocks(len(item), size)]
        found: list[list] = [[] for _ in items]
        for (n, piece), cost in zip(pieces, self._surprises([piece for _, piece in pieces])[1]):
            found[n].append(p_values_among(known[:, len(piece) - 1], -cost))
        return np.array([min(1, np.mean(own) * min(2, len(own))) if own else 1.0 for own in found])

    def stepper(self, n_rows: int, prefix: np.ndarray | None = None) -> Stepper:
        """Steps on from `prefix`, tokens of (rows, length) that are read in one pass."""
        network, cache = self.network, []  # type: ignore[var-annotated]
        opening = np.c_[np.full(n_rows, self.start_token), np.empty((n_rows, 0), int) if prefix is None else prefix]

        @torch.inference_mode()
        def step(t: int, previous: Any) -> np.ndarray:
            if t:
                logits = network(self._tensor(previous[:, None]), cache)
            else:
                for _, logits in self._passes(opening, cache):  # noqa: B007  (only the last are wanted)
                    pass
            return logits[:, -1].cpu().numpy().astype(np.float64)

        return step

    def complete(
        self,
        X: Any,
        random_state: Any = None,
        temperature: float = 1.0,
        *,
        length: int | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
    ) -> Any:
        """X with its NaNs drawn, and continued by `length` tokens or to its end. By default X with NaNs gets no more.

        Each token is drawn from the `top_k` likeliest, and from the fewest whose probabilities add up to `top_p`.
        """
        items, alone = self._sequences(X, holes=True)
        check_count("length", length, least=0, optional=True)
        prompts = [self._tokens(item, ended=False) for item in items]
        if length is None:
            length = 0 if any(MISSING in own for own in prompts) else self.length_
            if length and self.items_ and not self.ends_:
                length = max(0, self.length_ - max(map(len, prompts)))
        drawn = generate(self, prompts, length, random_state, temperature, top_k, top_p)
        if self.vocabulary_:
            drawn = [
                item + self.vocabulary.decode(own[len(given) :]) for item, given, own in zip(items, prompts, drawn)
            ]
        if alone:
            return drawn[0]
        return drawn if self.vocabulary_ or self.ends_ or np.ptp(list(map(len, drawn))) else np.array(drawn)

    def sample(self, n: int = 1, random_state: Any = None, temperature: float = 1.0, **choices: Any) -> Any:
        """n new texts or sequences. `length`, `top_k` and `top_p` are those of `complete`."""
        self._require_fit()
        check_count("n", n)
        return self.complete(["" if self.vocabulary_ else []] * n, random_state, temperature, **choices)

    def _check_restored(self) -> None:
        self.check_options()
        if self.vocabulary_ is not None:
            self.vocabulary = Vocabulary(**self.vocabulary_)
            self.n_values_ = len(self.vocabulary.pieces)
        if self.calibration_.ndim != (1 if self.items_ else 2):
            raise InputError("calibration_ has the wrong shape")
        self._set_weights(self.weights_)
