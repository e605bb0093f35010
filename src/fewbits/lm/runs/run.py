"""A finished run, and the questions that it answers. PyTorch loads for the first that needs the language model."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fewbits.dictionary.base import Dictionary
from fewbits.estimator import load_model, seed_from
from fewbits.io.outputs import Json, Location, claim, read_json
from fewbits.io.texts.documents import PromptLike, Source, Texts, document, paths_in
from fewbits.lm.models.load import StudiedModel
from fewbits.lm.models.sites import describe_place, dictionary_sites
from fewbits.lm.runs.folder import MANIFEST, METRICS, MODEL, files_of, read_manifest
from fewbits.reports.catalogue import Catalogue, title
from fewbits.reports.labels import Labels, NotLabels, write_script
from fewbits.reports.page import written_by
from fewbits.runtime.errors import InputError, check_amount, check_count
from fewbits.runtime.progress import console

if TYPE_CHECKING:
    import pandas as pd

    from fewbits.lm.analysis.active import ActiveToken
    from fewbits.lm.analysis.explain import Explanation
    from fewbits.lm.analysis.interventions import PlacedDictionary
    from fewbits.lm.analysis.search import FeatureSearch
    from fewbits.lm.analysis.steer import Steered
    from fewbits.lm.models.protocol import LanguageModel

MEASURED, MOST_MEASURED = 96, 100_000


@dataclass(frozen=True, repr=False)
class Example:
    """A passage, with a feature's activation on each token. `peak` is the token that it was chosen for.

    `source` is its file, and its line or row. Runs from before 0.3.0 did not keep that.
    """

    tokens: list[str]
    activations: list[float]
    peak: int
    source: Source | None = None

    @classmethod
    def of(cls, stored: Json) -> "Example":
        source = stored.get("source")
        place = source and Source(source["file"], source["number"], source["unit"])
        return cls(stored["tokens"], stored["activations"], stored["peak"], place)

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
        return f"<{self.activation:g} {marked!r}{f' at {self.source}' if self.source else ''}>"


def _load_dictionary(folder: Path) -> Dictionary:
    dictionary = load_model(folder / MODEL)
    if not isinstance(dictionary, Dictionary):
        raise InputError(f"{folder / MODEL} holds a {type(dictionary).__name__}, and not this run's features.")
    return dictionary


def _listed(value: object) -> list:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


class Run:
    """The folder that `features` wrote: its `dictionary`, `metrics` and `settings`, and the `report`'s path."""

    def __init__(self, folder: Location, studied: StudiedModel | None = None) -> None:
        self.folder = Path(folder).resolve()
        self.report = self.folder / "index.html"
        self.settings: Json = read_manifest(Path(folder))["settings"]
        self.metrics = read_json(self.folder / METRICS)
        self.dictionary = dictionary = _load_dictionary(self.folder)
        reads, _ = dictionary_sites(self.settings["layer"], self.settings["site"])
        self.studied = studied or StudiedModel(self.settings, reads, dictionary.trained_on_.get("model_sketch"))
        self._opened_metrics = deepcopy(self.metrics)
        self._catalogue = Catalogue(self.folder, Labels(self.folder, dictionary))
        self._placed: PlacedDictionary | None = None
        self._search: FeatureSearch | None = None

    def __repr__(self) -> str:
        n_features, model, layer = (self.settings[name] for name in ("n_components", "model", "layer"))
        return f"<{n_features:,} features of {model}, layer {layer}: {self.report}>"

    def _repr_html_(self) -> str:
        from fewbits.reports.features import run_summary

        place = describe_place([self.settings["layer"]], self.settings["site"])
        return run_summary(self.settings, self.metrics, place, self.report)

    @property
    def catalogue(self) -> Catalogue:
        """Pages are read on demand, so those of a later run in this folder would be given for these features."""
        if read_json(self.folder / METRICS) != self._opened_metrics:
            raise InputError(f"{self.folder} has been replaced by another run. Open it again with fb.load.")
        return self._catalogue

    @property
    def labels(self) -> dict[int, str]:
        """The names that you have given to features, from the run's labels.csv."""
        return dict(self.catalogue.labels)

    @property
    def titles(self) -> Mapping[int, str]:
        """Each feature's label or, if it has none, the tokens that it fires on → those that it promotes."""
        return self.catalogue.titles

    def _check_feature(self, feature: int) -> None:
        check_count("feature", feature, least=0)
        if feature >= (total := len(self.dictionary.components_)):
            raise InputError(f"there is no feature {feature}: they are numbered 0 to {total - 1}.")

    def label(self, feature: int, text: str) -> None:
        """Name a feature, in labels.csv and on the pages. An empty text removes its label."""
        self._check_feature(feature)
        self.catalogue.labels.update({int(feature): text})

    def label_from(self, path: Location, encoding: str = "utf-8") -> int:
        """Take the labels of a table with the columns feature and label. Returns how many there were."""
        texts = self.catalogue.labels.read_from(Path(path), encoding)
        self.catalogue.labels.update(texts)
        return len(texts)

    def examples(self, feature: int, n: int | None = None) -> list[Example]:
        """The passages where the feature fires most strongly, strongest first. Up to 16 are kept."""
        check_count("n", n, least=0, optional=True)
        return [Example.of(example) for example in self.page(feature)["strongest"][:n]]

    def page(self, feature: int) -> Json:
        """All that the report shows of a feature, such as its `title`, `count`, `tokens` and what it `promotes`."""
        self._check_feature(feature)
        catalogue = self.catalogue
        page = deepcopy(catalogue.page(feature))
        return page | {"title": title(page), "label": catalogue.labels.get(feature)}

    def attach(self, model: object, tokenizer: object = None, device: str = "cpu") -> None:
        """Put questions to this language model: one that has moved, has no name, or was tuned since."""
        self.studied.attach(model, tokenizer, device)

    @property
    def model(self) -> "LanguageModel":
        return self.studied.get()

    @property
    def placed(self) -> "PlacedDictionary":
        from fewbits.lm.analysis.interventions import PlacedDictionary

        if self._placed is None or self._placed.model is not self.model:
            self._placed = PlacedDictionary(self.model, self.dictionary, self.settings["layer"], self.settings["site"])
        return self._placed

    def active(self, text: PromptLike) -> list["ActiveToken"]:
        """The features that fire on each token of a new text or chat."""
        from fewbits.lm.activations.corpus import Corpus
        from fewbits.lm.analysis.active import active_tokens

        corpus = Corpus.of_documents(self.model.tokenizer, [document(text)], self.settings["context"])
        return active_tokens(self.placed, corpus)

    def search(self, query: str | Sequence[str], n: int = 20) -> "pd.DataFrame":
        """The features that some words or example sentences are about: feature, label, score and reason.

        Parameters
        ----------
        n
            The most features to list.
        """
        check_count("n", n)
        queries = _listed(query)
        if not queries or not all(isinstance(text, str) and text.strip() for text in queries):
            raise InputError("the query must be some words, or a list of sentences, and not empty.")
        from fewbits.lm.analysis.search import FeatureSearch

        catalogue = self.catalogue
        if self._search is None or self._search.placed is not self.placed:
            self._search = FeatureSearch(self.placed, catalogue, self.settings["context"], self.settings["tokens"])
        return self._search.search(queries, n)

    def compare(
        self,
        texts: Texts,
        other_texts: Texts | None = None,
        *,
        column: str | None = None,
        by: str | None = None,
        alpha: float = 0.05,
        encoding: str = "utf-8",
        out: Location | None = None,
        overwrite: bool = False,
        verbose: bool = True,
    ) -> "pd.DataFrame":
        """The features that are commoner in one body of text, or group of rows, than in the others; the surest first.

        The columns are feature, label, group, rate, other_rate and p_value. `out` is an .html page or a .csv file.

        Parameters
        ----------
        column
            The column of a table that holds the text. By default its only column of sentences.
        by
            The column to group a table's rows by. Each group is compared with all the others.
        alpha
            The largest adjusted p-value to list.
        encoding
            The encoding of files that have no byte-order mark.
        """
        check_amount("alpha", alpha)
        if alpha > 1:
            raise InputError(f"alpha is a p-value, so it must be at most 1, not {alpha}.")
        from fewbits.lm.analysis.compare.comparing import compare
        from fewbits.lm.analysis.compare.groups import GroupReader
        from fewbits.reports.comparison import SUFFIXES

        inputs = [*files_of(self.folder), *paths_in(texts), *paths_in([] if other_texts is None else other_texts)]
        replaceable = overwrite or written_by("compare")  # not a table, which may have been edited since
        with claim(out, inputs, overwrite=replaceable, suffixes=SUFFIXES) if out else nullcontext() as path:
            reader = GroupReader(self.model.tokenizer, column, encoding)
            grouped = reader.read(texts, other_texts, by, self.settings["context"])
            return compare(self.placed, self.catalogue, grouped, alpha, path, verbose)

    def explain(
        self, prompt: PromptLike, target: str | None = None, versus: str | None = None, *, n: int = MEASURED
    ) -> "Explanation":
        """Which features make the model go on with `target`, measured by taking each away.

        Parameters
        ----------
        target
            What follows the prompt, with any space before it. By default the likeliest token.
        versus
            A rival: explain why the target and not this.
        n
            How many features to measure.
        """
        return explain_runs([self], prompt, target, versus, n)

    def steer(
        self,
        prompt: PromptLike,
        feature: int | Sequence[int],
        strength: float | Sequence[float] | None = None,
        *,
        remove: bool = False,
        length: int = 40,
        temperature: float = 1.0,
        random_state: int | None = 0,
    ) -> "Steered":
        """Continue a prompt or chat twice: as it is, and with one or more features changed at every token.

        Parameters
        ----------
        strength
            How much to add, in multiples of the feature's largest activation: one for all, or one for each. By default
            1, or 0 with remove.
        remove
            Take away whatever the feature has at each token, before adding any.
        length
            The most tokens to generate.
        temperature
            Below 1 sharpens each choice, and 0 takes the likeliest token.
        random_state
            The seed.
        """
        if strength is None:
            strength = 0 if remove else 1
        amounts = self._amounts(_listed(feature), _listed(strength))
        check_count("length", length)
        check_amount("temperature", temperature, zero=True)
        from fewbits.lm.analysis.steer import steer

        opening = self.model.tokenizer.prompt(prompt, continued=True)
        return steer(self.placed, opening, amounts, remove, length, temperature, seed_from(random_state))

    def _amounts(self, features: list[int], strengths: list[float]) -> dict[int, float]:
        for feature in features:
            self._check_feature(feature)
        if not features or len(set(features)) < len(features):
            raise InputError(f"give each feature to steer with once, not {features}.")
        if len(strengths) not in (1, len(features)):
            raise InputError(
                f"there are {len(strengths)} strengths for {len(features)} features. Give one, or one each."
            )
        amounts: dict[int, float] = {}
        for feature, strength in zip(features, strengths * len(features)):
            if not isinstance(strength, Real) or not np.isfinite(strength):
                raise InputError(f"strength must be a finite number, not {strength!r}.")
            peak = self.catalogue.page(feature)["peak"] if strength else 0
            if strength and not peak:
                raise InputError(f"feature {feature} never fires, so it has no size to steer by. Choose another.")
            amounts[int(feature)] = strength * peak
        return amounts


def carry_labels(folder: Path, work: Path, dictionary: Dictionary) -> Labels:
    """The labels of a new run, whose files are in `work`. Those of the run that it will replace stay with that one."""
    labels = Labels(folder, dictionary)
    write_script(work, labels.dictionary, {})
    if not labels.path.exists():
        return labels
    with suppress(NotLabels):
        if (folder / MANIFEST).exists() and (folder / MODEL).exists():
            Labels(folder, _load_dictionary(folder)).mark()
        write_script(work, labels.dictionary, labels)
        if note := labels.hidden_note():
            console.print(note)
    return labels


def explain_runs(
    runs: Sequence[Run], prompt: PromptLike, target: str | None, versus: str | None, n: int
) -> "Explanation":
    check_count("n", n, most=MOST_MEASURED)
    from fewbits.lm.analysis.explain import explain

    opening = runs[0].model.tokenizer.prompt(prompt, continued=True)
    return explain([(run.placed, run.catalogue) for run in runs], opening, target, versus, n)
