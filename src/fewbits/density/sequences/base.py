"""The contract for text and integer sequences. A subclass gives network(ids, cache), which returns logits."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, field
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fewbits.density.calibration import MIN_CALIBRATION, p_values_among, warn_if_unable_to_flag
from fewbits.density.sequences import held_out
from fewbits.density.sequences.generation import generate
from fewbits.density.sequences.held_out import Parts, total_length
from fewbits.density.sequences.items import Item, as_sequences
from fewbits.density.sequences.scoring import p_values_by_pieces, passes, spread_over_characters, token_surprises
from fewbits.density.sequences.vocabulary import Vocabulary, learn_vocabulary
from fewbits.density.sequences.windows import IGNORED, Windows
from fewbits.density.torch_density import TorchDensity
from fewbits.density.values import MAX_VALUES, MISSING
from fewbits.density.walk import Stepper
from fewbits.estimator import Seed, options
from fewbits.io.model_files import digest
from fewbits.io.outputs import Location
from fewbits.runtime.errors import InputError, check_count
from fewbits.runtime.threads import blocks
from fewbits.training import ranks
from fewbits.training.muon import MuonModule

DEFAULT_SAMPLE_LENGTH = 500
FULL_BATCH_SECONDS = 150


@options
class SequenceDensity[Network: MuonModule](TorchDensity[Network]):
    """X is a string, a list of strings, or one or more sequences of whole numbers.

    Parameters
    ----------
    subwords
        For text: learn a vocabulary of this size. By default a token is a character.
    items
        Model the sequences as whole items, with their ends, and not as long texts. By default yes, for four or more
        whose median length is at most 2,000.
    context
        Tokens in a training window.
    dropout
        The share of activations dropped in training.
    n_values
        For integer sequences: values run from 0 to below this. By default the largest value seen, plus 1.
    """

    _: KW_ONLY
    subwords: int | None = None
    items: bool | None = None
    context: int = 128
    dropout: float = 0.0
    n_values: int | None = None
    _batch_tokens: ClassVar[int]
    _default_rate = 0.015
    _weight_decay = 0.1
    _max_default_epochs = 10
    vocabulary_: dict[str, list] | None = field(init=False)
    n_values_: int = field(init=False)

    def check_options(self) -> None:
        super().check_options()
        for name in "subwords", "n_values":
            check_count(name, getattr(self, name), optional=True, most=MAX_VALUES)
        check_count("context", self.context)

    @property
    def start_token(self) -> int:
        """It comes before every sequence. If `ends_`, it is also the last token of each."""
        return self.n_values_

    def _layer_sizes(self) -> tuple[int, int]:
        return self.n_values_ + 1, self.n_values_ + self.ends_

    def _checked_like_training(self, X: Iterable, allow_missing: bool = False) -> tuple[list[Item], bool]:
        items, is_alone = as_sequences(X, self.n_values_, allow_missing)
        if isinstance(items[0], str) != (self.vocabulary_ is not None):
            kind = "text" if self.vocabulary_ else "numbers"
            raise InputError(f"this model was fitted on {kind}, and X is not that.")
        return items, is_alone

    def check_items(self, X: Iterable, allow_missing: bool = False) -> tuple[list[Item], bool]:
        """X as a list of sequences that this model can take, and whether it was one alone."""
        self._require_fit()
        return self._checked_like_training(X, allow_missing)

    def _tokens(self, item: Item, ended: bool) -> np.ndarray:
        ids = self.vocabulary.encode(item)[0] if isinstance(item, str) else item
        return np.append(ids, self.start_token) if ended else ids

    def fit(
        self, X: Iterable, y: None = None, X_valid: Iterable | None = None, checkpoint: Location | None = None
    ) -> Self:
        """Learn from X. A twentieth is set aside for validation and another for `p_values`; or X_valid is halved."""
        self.check_options()
        items, _ = as_sequences(X, self.n_values or MAX_VALUES)
        is_text = isinstance(items[0], str)
        lengths = list(map(len, items))
        if not sum(lengths):
            raise InputError("X is empty.")
        if (self.n_values if is_text else self.subwords) is not None:
            raise InputError("subwords is for text, and n_values for integer sequences.")
        self.items_ = held_out.are_whole_items(items) if self.items is None else bool(self.items)
        self.ends_ = self.items_ and (is_text or len(set(lengths)) > 1)
        self.length_ = max(lengths) if self.items_ else DEFAULT_SAMPLE_LENGTH

        seed = self._resumable_seed(checkpoint)
        split = held_out.split_items if self.items_ else held_out.split_long_texts
        parts = split(items, seed) if X_valid is None else Parts(items, [], [])
        self.vocabulary_ = learn_vocabulary(list(map(str, parts.train)), self.subwords) if is_text else None
        self.n_values_ = self.n_values or MAX_VALUES
        if X_valid is not None:
            valid_items, _ = self._checked_like_training(X_valid)
            parts = split(valid_items, seed, is_validation_set=True)._replace(train=items)
        if self.vocabulary_ is not None:
            self._load_vocabulary(self.vocabulary_)
        elif self.n_values is None:
            self.n_values_ = max(2, *(int(np.asarray(item).max(initial=0)) + 1 for part in parts for item in part))

        self._learn(parts.train, parts.valid if total_length(parts.valid) else parts.train, seed, checkpoint)
        self._calibrate(parts.calibration)
        self.trained_on_ = {
            "sequences": len(items),
            "length": total_length(parts.train),
            "calibration_rows": len(self.calibration_),
        }
        return self

    def _load_vocabulary(self, stored: dict[str, list]) -> None:
        self.vocabulary = Vocabulary(**stored)
        self.n_values_ = len(self.vocabulary.pieces)

    def _windows(self, items: list[Item]) -> Windows:
        sequences = [self._tokens(item, self.ends_) for item in items]
        return Windows(sequences, self.start_token, self.context, of_long_text=not self.items_)

    def _default_batch_size(self, windows: Windows) -> int:
        on_cpu = self._device() == "cpu"
        size = self._batch_tokens * (1 if on_cpu else 4) * len(windows) // len(windows.tokens)
        if self.max_seconds and on_cpu:  # a short run needs many steps more than it needs exact ones
            size = int(size * np.clip((self.max_seconds / FULL_BATCH_SECONDS) ** 0.5, 0.25, 1))
        return max(1, min(size, max(4, len(windows) // 16)))

    def _learn(self, train: list[Item], valid: list[Item], seed: int, checkpoint: Location | None) -> None:
        windows, valid_windows = self._windows(train), self._windows(valid)
        batch_size = self.batch_size or self._default_batch_size(windows)

        def summed_loss(inputs: np.ndarray, targets: np.ndarray) -> Tensor:
            logits = self._module(self._tensor(inputs))
            return cross_entropy(logits.flatten(0, 1), self._tensor(targets).flatten(), reduction="sum")

        def loss(batch: np.ndarray, seed: int) -> Tensor:
            inputs, targets = windows.batch(batch, seed)
            share, weight = ranks.share_of(len(batch))
            return summed_loss(inputs[share], targets[share]) * (weight / int(np.sum(targets != IGNORED)))

        @torch.no_grad()
        def validate() -> float:
            numbers = np.arange(len(valid_windows))
            batches = [valid_windows.batch(numbers[block]) for block in blocks(len(numbers), batch_size)]
            n_targets = sum(int(np.sum(targets != IGNORED)) for _, targets in batches)
            return float(sum(summed_loss(*batch) for batch in batches)) / n_targets

        def data_digest() -> str:
            return digest(None, {"train": windows.tokens, "valid": valid_windows.tokens})

        self.history_ = self._train(np.arange(len(windows)), batch_size, loss, validate, seed, checkpoint, data_digest)

    def _surprises(self, items: list[Item], ended: bool) -> tuple[list[np.ndarray], np.ndarray]:
        """The surprise of each character or value, and of each whole item. An end's goes to the value before it."""
        encoded = [self.vocabulary.encode(item) if isinstance(item, str) else (item, None) for item in items]
        by_token = token_surprises(self.network, [self._tokens(ids, ended) for ids, _ in encoded], self.start_token)
        by_value = []
        for item, (ids, spans), surprises in zip(items, encoded, by_token):
            values, end = np.split(surprises, [len(ids)])
            values = values.copy() if spans is None else spread_over_characters(values, spans, len(item))
            values[-1:] += end.sum()
            by_value.append(values)
        return by_value, np.array([surprises.sum() for surprises in by_token])

    def score_samples(self, X: Iterable) -> np.ndarray:
        """log p of each text or sequence, in nats."""
        return -self._surprises(self.check_items(X)[0], self.ends_)[1]

    def surprise(self, X: Iterable) -> np.ndarray | list[np.ndarray]:
        """−log p of each character or value given the earlier ones: an array, or for several items a list of them."""
        items, is_alone = self.check_items(X)
        surprises, _ = self._surprises(items, self.ends_)
        if is_alone:
            return surprises[0]
        return np.array(surprises) if getattr(X, "ndim", 0) == 2 else surprises

    def _mean_scores(self, items: list[Item]) -> np.ndarray:
        return -self._surprises(items, self.ends_)[1] / [len(item) + 1 for item in items]

    def _calibrate(self, items: list[Item]) -> None:
        """`calibration_` is whole items' sorted mean scores; or (pieces, length), the scores of pieces' prefixes."""
        pieces, size = held_out.calibration_pieces(items)
        if self.items_ and (len(items) >= MIN_CALIBRATION or len(pieces) < held_out.MIN_PIECES):
            self.calibration_ = np.sort(self._mean_scores(items))
        else:
            surprises = np.reshape(self._surprises(pieces, ended=False)[0], (-1, size))
            self.calibration_ = -surprises.cumsum(axis=1).astype(np.float32)
        self._warn_if_unable_to_flag()

    def _warn_if_unable_to_flag(self) -> None:
        warn_if_unable_to_flag(len(self.calibration_), two_sided=self.calibration_.ndim == 2)

    def calibrate(self, X: Iterable) -> Self:
        """Base `p_values` on X instead. It must be ordinary, and have played no part in `fit`."""
        self._calibrate(self.check_items(X)[0])
        return self

    def p_values(self, X: Iterable) -> np.ndarray:
        """Small for sequences that are unlikely for their length. A model of long text judges them piece by piece."""
        items, _ = self.check_items(X)
        self._warn_if_unable_to_flag()
        if self.calibration_.ndim == 1:
            return p_values_among(self.calibration_, self._mean_scores(items))
        return p_values_by_pieces(items, self.calibration_, lambda pieces: -self._surprises(pieces, ended=False)[1])

    def stepper(self, n_rows: int, prefix: np.ndarray | None = None) -> Stepper:
        """Steps on from `prefix`, tokens of (rows, length) that are read in one pass."""
        network = self.network
        cache: list = []
        opening = np.full((n_rows, 1), self.start_token)
        if prefix is not None:
            opening = np.c_[opening, prefix]

        @torch.inference_mode()
        def step(t: int, previous: np.ndarray | None) -> np.ndarray:
            if previous is not None:
                logits = network(self._tensor(previous[:, None]), cache)
            else:
                for _, logits in passes(network, opening, cache):  # noqa: B007  (only the last are wanted)
                    pass
            return logits[:, -1].cpu().numpy().astype(np.float64)

        return step

    def _default_length(self, prompts: list[np.ndarray]) -> int:
        if any(MISSING in prompt for prompt in prompts):
            return 0
        if self.items_ and not self.ends_:
            return max(0, self.length_ - max(map(len, prompts)))
        return self.length_

    def complete(
        self,
        X: Iterable,
        random_state: Seed = None,
        temperature: float = 1.0,
        *,
        length: int | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
    ) -> Item | list[str] | list[np.ndarray]:
        """X with its NaNs drawn, and continued by `length` tokens or to its end. By default X with NaNs gets no more.

        Each token is drawn from the `top_k` likeliest, and from the fewest whose probabilities add up to `top_p`.
        """
        items, is_alone = self.check_items(X, allow_missing=True)
        check_count("length", length, least=0, optional=True)
        prompts = [self._tokens(item, ended=False) for item in items]
        if length is None:
            length = self._default_length(prompts)
        sequences = generate(self, prompts, length, random_state, temperature, top_k, top_p)
        if self.vocabulary_:
            endings = [self.vocabulary.decode(ids[len(prompt) :]) for prompt, ids in zip(prompts, sequences)]
            texts = [f"{item}{ending}" for item, ending in zip(items, endings)]
            return texts[0] if is_alone else texts
        if is_alone:
            return sequences[0]
        is_ragged = self.ends_ or len(set(map(len, sequences))) > 1
        return sequences if is_ragged else np.array(sequences)

    def sample(
        self,
        n: int = 1,
        random_state: Seed = None,
        temperature: float = 1.0,
        *,
        length: int | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
    ) -> Item | list[str] | list[np.ndarray]:
        """n new texts or sequences. `length`, `top_k` and `top_p` are those of `complete`."""
        self._require_fit()
        check_count("n", n)
        blanks = ["" if self.vocabulary_ else []] * n
        return self.complete(blanks, random_state, temperature, length=length, top_k=top_k, top_p=top_p)

    def _check_restored(self) -> None:
        self.check_options()
        if self.vocabulary_ is not None:
            self._load_vocabulary(self.vocabulary_)
        if self.calibration_.ndim not in (1, 2):
            raise InputError("calibration_ has the wrong shape")
        self._set_weights(self.weights_)
