"""A finished run, from Python."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fewbits.estimator import load_model
from fewbits.io.documents import document
from fewbits.io.outputs import Location, read_json
from fewbits.lm.models.load import language_model
from fewbits.lm.models.sites import Site
from fewbits.lm.runs.folder import METRICS, MODEL, read_manifest
from fewbits.reports.features import read_feature
from fewbits.runtime.errors import InputError, check_amount, check_count

if TYPE_CHECKING:
    from fewbits.lm.analysis.steer import Steered
    from fewbits.lm.models.protocol import LanguageModel


@dataclass(frozen=True, repr=False)
class Example:
    """A passage, with a feature's activation on each token. `peak` is the token that it was chosen for."""

    tokens: list[str]
    activations: list[float]
    peak: int

    @property
    def text(self) -> str:
        return "".join(self.tokens)

    @property
    def token(self) -> str:
        return self.tokens[self.peak]

    @property
    def activation(self) -> float:
        return self.activations[self.peak]

    def __repr__(self) -> str:
        marked = "".join(f"[[{token}]]" if i == self.peak else token for i, token in enumerate(self.tokens))
        return f"<{self.activation:g} {marked!r}>"


@dataclass(frozen=True)
class ActiveToken:
    """A token, and the activation of each feature that fires on it, strongest first."""

    token: str
    features: dict[int, float]


class Run:
    """The folder that `features` wrote: its `dictionary`, `metrics` and `settings`, and the `report`'s path."""

    def __init__(self, folder: Location, model: "LanguageModel | None" = None) -> None:
        self.folder = Path(folder).resolve()
        self.report = self.folder / "index.html"
        self.settings = read_manifest(Path(folder))["settings"]
        self.metrics = read_json(self.folder / METRICS)
        self.dictionary = load_model(self.folder / MODEL)
        self._model = model

    def __repr__(self) -> str:
        s = self.settings
        return f"<{s['n_components']:,} features of {s['model']}, layer {s['layer']}: {self.report}>"

    def examples(self, feature: int, n: int | None = None) -> list[Example]:
        """The passages where the feature fires most strongly, strongest first. Up to 16 are kept."""
        check_count("n", n, least=0, optional=True)
        return [Example(**example) for example in self.page(feature)["strongest"][:n]]

    def page(self, feature: int) -> dict[str, Any]:
        """All that the report shows of a feature, such as its `count`, `peak`, `tokens` and what it `promotes`."""
        check_count("feature", feature, least=0)
        if feature >= (total := len(self.dictionary.components_)):
            raise InputError(f"there is no feature {feature}: they are numbered 0 to {total - 1}.")
        return read_feature(self.folder, feature)

    def attach(self, model: Any, tokenizer: Any = None, device: str = "cpu") -> None:
        """Use this language model for `active` and `steer`: one that has moved, has no name, or was tuned since."""
        self._model = language_model(model, tokenizer, device)

    @property
    def model(self) -> "LanguageModel":
        if self._model is None:
            if not self.settings["model"]:
                raise InputError("this run's model has no name to load it by. Call run.attach(model, tokenizer).")
            model = language_model(self.settings["model"])
            studied = self.dictionary.trained_on_["model_sketch"]
            if np.linalg.norm(np.subtract(model.sketch(self._site()), studied)) > 0.05 * np.linalg.norm(studied):
                raise InputError(f"{model.name} is not the model that this run studied. Call run.attach(model).")
            self._model = model
        return self._model

    def _site(self) -> Site:
        return Site(self.settings["layer"], self.settings["site"])

    def active(self, text: str) -> list[ActiveToken]:
        """The features that fire on each token of a new text."""
        from fewbits.lm.activations.corpus import Corpus
        from fewbits.lm.activations.store import run_windows

        corpus = Corpus.of_documents(self.model.tokenizer, [document(text)], self.settings["context"])
        if not len(corpus.ids):
            return []
        pieces, bounds = corpus.whole_characters(0, len(corpus.ids))
        found: list[dict[int, float]] = [{} for _ in pieces]
        for tokens, values in run_windows(self.model, [self._site()], corpus):
            codes = self.dictionary.transform(values[self._site()]).tocoo()
            owners = bounds.searchsorted(tokens[codes.row], "right") - 1
            for piece, feature, value in zip(owners.tolist(), codes.col.tolist(), codes.data.tolist()):
                found[piece][feature] = max(value, found[piece].get(feature, 0))
        return [
            ActiveToken(piece, dict(sorted(features.items(), key=lambda item: -item[1])))
            for piece, features in zip(pieces, found)
        ]

    def steer(
        self,
        prompt: str,
        feature: int,
        strength: float | None = None,
        *,
        remove: bool = False,
        length: int = 40,
        temperature: float = 1.0,
        random_state: int | None = 0,
    ) -> "Steered":
        """Continue a prompt twice: as it is, and with a feature changed at every token.

        Parameters
        ----------
        strength
            How much to add, in multiples of the feature's largest activation. By default 1, or 0 with remove.
        remove
            Take away whatever the feature has at each token, before adding any.
        length
            Tokens to generate.
        temperature
            Below 1 sharpens each choice, and 0 takes the likeliest token.
        random_state
            The seed.
        """
        from fewbits.lm.analysis.steer import steer

        peak, strength = self.page(feature)["peak"], float(not remove) if strength is None else strength
        check_amount("the size of strength", abs(strength), zero=True)
        check_count("length", length)
        check_amount("temperature", temperature, zero=True)
        if not isinstance(prompt, str):
            raise InputError(f"prompt must be a string, not {type(prompt).__name__}.")
        if strength and not peak:
            raise InputError(f"feature {feature} never fires, so it has no size to steer by. Choose another.")
        where = self.model, self._site(), self.dictionary
        return steer(*where, prompt, feature, strength * peak, remove, length, temperature, random_state)
