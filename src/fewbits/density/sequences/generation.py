"""Continuing sequences."""

from typing import Any

import numpy as np
from scipy.special import softmax

from fewbits.density.sequences.vocabulary import BYTES
from fewbits.density.values import MISSING
from fewbits.density.walk import walk
from fewbits.estimator import seed_from
from fewbits.kernels.heads import draw
from fewbits.runtime.errors import InputError, check_amount, check_count
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks

BLOCK_ROWS = 256


def _truncate(logits: np.ndarray, temperature: float, top_k: int | None, top_p: float) -> None:
    order = np.argsort(-logits, axis=1, kind="stable")
    ranked = np.take_along_axis(logits, order, axis=1)
    ranked[:, top_k or logits.shape[1] :] = -np.inf
    shares = softmax(ranked / max(temperature, 1e-6), axis=1)
    ranked[shares.cumsum(axis=1) - shares >= top_p] = -np.inf
    np.put_along_axis(logits, order, ranked, axis=1)


def generate(
    model: Any,
    prompts: list[np.ndarray],
    length: int,
    random_state: Any,
    temperature: float,
    top_k: int | None,
    top_p: float,
) -> list[Any]:
    """Each prompt with its MISSING tokens drawn, and `length` more unless the model ends it sooner."""
    check_amount("temperature", temperature, zero=True)
    check_count("top_k", top_k, optional=True)
    check_amount("top_p", top_p)
    if top_p > 1:
        raise InputError(f"top_p must be at most 1, not {top_p}.")
    require_memory(16 * len(prompts) * length, f"{len(prompts) * length:,} tokens")
    generator = np.random.default_rng(seed_from(random_state))

    def block(own: list[np.ndarray]) -> list[np.ndarray]:
        given = np.array(list(map(len, own)))
        ends, tokens = given + length, np.full((given.max() + length, len(own)), MISSING, np.int32)
        for column, prompt in zip(tokens.T, own):
            column[: len(prompt)] = prompt

        def choose(place: int, logits: np.ndarray) -> np.ndarray | None:
            if model.vocabulary_:  # loose bytes would not be text
                logits[:, :BYTES] = -np.inf
            logits[place < given, model.start_token :] = -np.inf
            if top_k or top_p < 1:
                _truncate(logits, temperature, top_k, top_p)
            draw(logits, tokens[place], generator.random(len(own)), float(temperature), np.zeros(len(own)))
            np.minimum(ends, place, out=ends, where=tokens[place] == model.start_token)
            return tokens[place] if place + 1 < ends.max() else None

        first = int(np.r_[(tokens == MISSING).any(axis=1), True].argmax())
        walk(model.stepper(len(own), tokens[:first].T), choose, range(first, len(tokens)))
        return [column[:end].copy() for column, end in zip(tokens.T, ends)]

    return [drawn for part in blocks(len(prompts), BLOCK_ROWS) for drawn in block(prompts[part])]
