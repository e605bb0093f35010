"""Generating with features raised or removed. Only those features' part of the activations changes."""

from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from fewbits.density.walk import walk
from fewbits.lm.analysis.interventions import PlacedDictionary
from fewbits.lm.models.tokenizers import Prompt
from fewbits.runtime.errors import InputError

PLAIN, STEERED, SHADOW = range(3)  # the shadow is steered, but reads the plain text, so that the two can be compared
LISTED, LEAST_CHANGE = 10, 1.01


@dataclass(frozen=True)
class Steered:
    """Two continuations from the same random numbers.

    `likelier` has the tokens that gain the most probability along the plain one, and the factor that each gains by.
    `less_likely` has those that lose the most. `note` says if a feature to remove never fired.
    """

    prompt: str
    plain: str
    steered: str
    likelier: dict[str, float]
    less_likely: dict[str, float]
    note: str


def _gainers(before: np.ndarray, after: np.ndarray) -> list[int]:
    largest = np.argsort(before - after)[:LISTED].tolist()
    return [token for token in largest if after[token] > LEAST_CHANGE * before[token]]


def steer(
    placed: PlacedDictionary,
    prompt: Prompt,
    amounts: dict[int, float],
    remove: bool,
    length: int,
    temperature: float,
    seed: int,
) -> Steered:
    """Adds amounts[feature] of each feature at every token; with `remove`, in place of what the token has of it."""
    model, tokenizer, features = placed.model, placed.model.tokenizer, list(amounts)
    if model.max_context and len(prompt.ids) + length > model.max_context:
        raise InputError(f"{model.name} reads at most {model.max_context} tokens. Shorten the prompt or --length.")
    atoms = placed.atoms(features)
    push = atoms.new_tensor(list(amounts.values())) @ atoms
    ends = tokenizer.end_tokens if prompt.is_chat else []  # prose has no end
    forbidden = sorted(set(tokenizer.forbidden_tokens).difference(ends))
    generator = np.random.default_rng(seed)
    tokens: list[np.ndarray] = []
    probabilities: list[np.ndarray] = []  # summed along the plain continuation
    ended = np.zeros(3, bool)
    cache: list = []
    removed = np.zeros(len(features), bool)

    def step(place: int, previous: np.ndarray | None) -> np.ndarray:
        def change(inputs: Tensor, outputs: Tensor) -> Tensor:
            where = slice(STEERED, None), slice(0 if place else 1, None)  # position 0 had no part in training
            outputs = outputs.clone()
            if remove and inputs[where].numel():
                present = placed.dictionary.transform(inputs[where].flatten(0, 1))[:, features].toarray()
                removed[:] |= present.any(axis=0)
                outputs[where] -= (atoms.new_tensor(present) @ atoms).view_as(outputs[where])
            outputs[where] += push
            return outputs

        ids = torch.tensor([prompt.ids] * 3 if previous is None else previous[:, None])
        logits = model.run(ids, edits=placed.edits(change), cache=cache).logits[:, -1].double().cpu().numpy()
        if not np.isfinite(logits).all():
            raise InputError("the model overflowed. Lower the strength.")
        return logits if push.any() or remove else logits[[PLAIN] * 3]  # rows of a batch may be rounded differently

    def choose(place: int, logits: np.ndarray) -> np.ndarray | None:
        logits[:, forbidden] = -np.inf
        if not ended[PLAIN]:
            probabilities[:] = [sum(probabilities, softmax(logits, axis=1))]
        # Shared Gumbel noise, so that the two texts part only where the steering changes the choice.
        chosen = (logits + temperature * generator.gumbel(size=logits.shape[1])).argmax(axis=1)
        chosen[SHADOW] = chosen[PLAIN]
        tokens.append(chosen)
        ended[:] |= np.isin(chosen, ends)
        return None if ended.all() else chosen

    def continuation(row: int) -> str:
        written = takewhile(lambda token: token not in ends, (int(chosen[row]) for chosen in tokens))
        return tokenizer.decode([*prompt.ids, *written])[len(tokenizer.decode(prompt.ids)) :]

    def factors(changed: list[int]) -> dict[str, float]:
        return dict(zip(tokenizer.names(changed), (after[changed] / before[changed].clip(min=1e-300)).tolist()))

    walk(step, choose, range(length))
    note = ""
    if remove and not removed.all():
        silent = ", ".join(str(feature) for feature, fired in zip(features, removed) if not fired)
        note = f"Feature {silent} is silent on this text, so there is nothing to remove. Try one of its examples."
    before, _, after = probabilities[0]
    changes = factors(_gainers(before, after)), factors(_gainers(after, before))
    return Steered(prompt.text, continuation(PLAIN), continuation(STEERED), *changes, note)
