"""Generating with a feature raised or removed. Only that feature's part of the activations changes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax

from fewbits.density.values import MISSING
from fewbits.density.walk import walk
from fewbits.dictionary.base import Dictionary
from fewbits.estimator import seed_from
from fewbits.kernels.heads import draw
from fewbits.lm.models.protocol import LanguageModel
from fewbits.lm.models.sites import Site
from fewbits.runtime.errors import InputError

PLAIN, STEERED, SHADOW = range(3)  # the shadow is steered, but reads the plain text, so that the two can be compared
LIKELIER = 10


@dataclass(frozen=True)
class Steered:
    """Two continuations from the same random numbers.

    `likelier` has the tokens that gain the most probability along the plain one, and the factor that each gains by.
    """

    prompt: str
    plain: str
    steered: str
    likelier: dict[str, float]


def steer(
    model: LanguageModel,
    site: Site,
    dictionary: Dictionary,
    prompt: str,
    feature: int,
    amount: float,
    remove: bool,
    length: int,
    temperature: float,
    random_state: object,
) -> Steered:
    opening = model.tokenizer.prompt(prompt).ids
    if model.max_context and len(opening) + length > model.max_context:
        raise InputError(f"{model.name} reads at most {model.max_context} tokens. Shorten the prompt or --length.")
    atom, generator = (
        torch.tensor(dictionary.scaled_atoms(feature)).float(),
        np.random.default_rng(seed_from(random_state)),
    )
    tokens, unwritten = np.full((length, 3), MISSING, np.int32), model.tokenizer.forbidden_tokens
    mass: Any = 0
    cache: list = []

    def step(t: int, previous: np.ndarray) -> np.ndarray:
        def edit(values: torch.Tensor) -> torch.Tensor:
            values = values.clone()
            own = values[STEERED:, 0 if t else 1 :]  # the start token is not text, and had no part in training
            if remove and own.numel():
                present = dictionary.transform(own.flatten(0, 1))[:, [feature]].toarray()
                own -= (torch.tensor(present).view(*own.shape[:2], 1) * atom).to(own)
            own += amount * atom.to(own)
            return values

        ids = torch.tensor(previous[:, None] if t else [opening] * 3).long()
        logits = model.run(ids, edits={site: edit}, cache=cache).logits[:, -1].cpu().numpy().astype(np.float64)
        if not np.isfinite(logits).all():
            raise InputError("the model overflowed. Lower the strength.")
        return logits if amount or remove else logits[[PLAIN] * 3]  # rows of a batch may be rounded differently

    def choose(place: int, logits: np.ndarray) -> np.ndarray:
        nonlocal mass
        logits[:, unwritten] = -np.inf
        mass += np.exp(log_softmax(logits, axis=1))
        draw(logits, tokens[place], np.full(3, generator.random()), float(temperature), np.zeros(3))
        tokens[place, SHADOW] = tokens[place, PLAIN]
        return tokens[place]

    walk(step, choose, range(length))
    before, _, after = mass
    gained = [token for token in np.argsort(before - after)[:LIKELIER].tolist() if after[token] > 1.01 * before[token]]
    lead = len(model.tokenizer.decode(opening[1:]))
    plain, steered = (model.tokenizer.decode(opening[1:] + tokens[:, row].tolist())[lead:] for row in (PLAIN, STEERED))
    return Steered(
        prompt, plain, steered, dict(zip(model.tokenizer.spell(gained), (after[gained] / before[gained]).tolist()))
    )
