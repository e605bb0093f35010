"""Continuing sequences."""

from typing import Protocol

import numpy as np
from scipy.special import softmax

from fewbits.density.sequences.vocabulary import BYTES
from fewbits.density.values import MISSING
from fewbits.density.walk import Stepper, walk
from fewbits.estimator import Seed, seed_from
from fewbits.kernels.heads import draw
from fewbits.runtime.errors import InputError, check_amount, check_count
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks

BLOCK_ROWS = 256


class Writer(Protocol):
    vocabulary_: dict[str, list] | None

    @property
    def start_token(self) -> int: ...

    def stepper(self, n_rows: int, prefix: np.ndarray | None = None) -> Stepper: ...


def _truncate(logits: np.ndarray, temperature: float, top_k: int | None, top_p: float) -> None:
    order = np.argsort(-logits, axis=1, kind="stable")
    ranked = np.take_along_axis(logits, order, axis=1)
    ranked[:, top_k or logits.shape[1] :] = -np.inf
    shares = softmax(ranked / max(temperature, 1e-6), axis=1)
    ranked[shares.cumsum(axis=1) - shares >= top_p] = -np.inf
    np.put_along_axis(logits, order, ranked, axis=1)


def generate(
    model: Writer,
    prompts: list[np.ndarray],
    length: int,
    random_state: Seed,
    temperature: float,
    top_k: int | None,
    top_p: float,
) -> list[np.ndarray]:
    """Each prompt with its MISSING tokens drawn, and `length` more unless the model ends it sooner."""
    check_amount("temperature", temperature, zero=True)
    check_count("top_k", top_k, optional=True)
    check_amount("top_p", top_p)
    if top_p > 1:
        raise InputError(f"top_p must be at most 1, not {top_p}.")
    require_memory(16 * len(prompts) * length, f"{len(prompts) * length:,} tokens")
    generator = np.random.default_rng(seed_from(random_state))

    def continue_block(prompts: list[np.ndarray]) -> list[np.ndarray]:
        n_rows = len(prompts)
        n_given = np.array(list(map(len, prompts)))
        ends = n_given + length
        tokens = np.full((ends.max(), n_rows), MISSING, np.int32)
        for column, prompt in zip(tokens.T, prompts):
            column[: len(prompt)] = prompt

        def choose(place: int, logits: np.ndarray) -> np.ndarray | None:
            if model.vocabulary_:  # loose bytes would not be text
                logits[:, :BYTES] = -np.inf
            logits[place < n_given, model.start_token :] = -np.inf  # a prompt cannot end in its middle
            if top_k or top_p < 1:
                _truncate(logits, temperature, top_k, top_p)
            draw(logits, tokens[place], generator.random(n_rows), float(temperature), np.zeros(n_rows))
            np.minimum(ends, place, out=ends, where=tokens[place] == model.start_token)
            return tokens[place] if place + 1 < ends.max() else None

        first_missing = int(np.r_[(tokens == MISSING).any(axis=1), True].argmax())
        walk(model.stepper(n_rows, tokens[:first_missing].T), choose, range(first_missing, len(tokens)))
        return [column[:end].copy() for column, end in zip(tokens.T, ends)]

    return [ids for block in blocks(len(prompts), BLOCK_ROWS) for ids in continue_block(prompts[block])]
