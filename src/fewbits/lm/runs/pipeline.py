"""One dictionary on one harvest: trained if need be, measured, and written up as a run."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fewbits.estimator import load_model
from fewbits.io.model_files import FORMAT_VERSION, digest
from fewbits.io.outputs import require_space, write_json
from fewbits.io.rows import Rows, sample_rows
from fewbits.lm.activations.store import Activations, fill
from fewbits.lm.analysis.evaluate import Evaluation
from fewbits.lm.analysis.examples import describe_features
from fewbits.lm.runs.folder import METRICS, MODEL, RunFolder
from fewbits.reports.features import BYTES_PER_FEATURE, write_report
from fewbits.runtime.errors import InputError
from fewbits.runtime.progress import console
from fewbits.training import ranks
from fewbits.training.streams import Stream

LEAST_TOKENS = 1000
MOST_PAGES = 2**16


@dataclass
class Study:
    activations: Activations
    train: Rows | Stream
    context: int
    pages: Any
    verbose: bool
    evaluation: Evaluation = field(init=False)

    def __post_init__(self) -> None:
        self.evaluation = Evaluation(self.activations)

    def _paged(self, dictionary: Any) -> np.ndarray:
        if self.pages is None:
            return np.arange(min(dictionary.n_components, MOST_PAGES))
        chosen = np.unique(list(self.pages))
        if chosen.dtype.kind not in "iu" or chosen[0] < 0 or chosen[-1] >= dictionary.n_components:
            raise InputError(f"pages must be numbers of features, from 0 to {dictionary.n_components - 1}.")
        return chosen

    def check(self, dictionary: Any) -> None:
        self._paged(dictionary)
        (n_train, dim), fitted = self.train.shape, hasattr(dictionary, "components_")
        if not fitted:
            dictionary.check_options(dim)
        elif dictionary.n_features_in_ != dim:
            raise InputError(f"the dictionary takes {dictionary.n_features_in_} values, but this site has {dim}.")
        least = max(LEAST_TOKENS, 0 if fitted else dictionary.n_components)
        self.activations.corpus.check_enough(
            least, advice="Give more text, or ask for fewer --components.", n_train=n_train
        )

    def _source(self) -> dict[str, Any]:
        model, site = self.activations.model, self.activations.site
        return {
            "model": model.name,
            "layer": site.layer,
            "site": site.name,
            "context": self.context,
            "tokens": len(self.activations),
        }

    def manifest(self, dictionary: Any) -> dict[str, Any]:
        """Two calls ask for the same run if they have the same manifest."""
        options = {k: v for k, v in dictionary.stored_options().items() if k not in ("verbose", "device")}
        settings = self._source() | {
            k: v.item() if isinstance(v, np.generic) else v for k, v in options.items() if k != "init"
        }
        manifest = {"format_version": FORMAT_VERSION, "activations": self.activations.key, "settings": settings}
        if settings.get("coder") == "encoder":
            del settings["coder"]
        if isinstance(self.train, Stream):
            manifest["stream"], settings["streamed_tokens"] = self.train.key, len(self.train)
        if hasattr(dictionary, "components_"):
            settings["dictionary"] = digest(None, dictionary.contents()[1])[:16]
        if self.pages is not None:
            settings["pages"] = digest(self._paged(dictionary))[:16]
        return manifest

    def _fit(self, dictionary: Any, folder: RunFolder) -> Any:
        saved, checkpoint = folder.work / MODEL, folder.work / "checkpoint.safetensors"
        if ranks.broadcast(saved.exists()):
            dictionary = load_model(saved)
        else:
            if not hasattr(dictionary, "components_"):
                resumable = "checkpoint" in inspect.signature(dictionary.fit).parameters
                dictionary.fit(self.train, **({"checkpoint": checkpoint} if resumable else {}))
            elif (
                dictionary.trained_on_.get("from") and dictionary.kind != "topk"
            ):  # its file does not say how sparse it is
                sample = sample_rows(self.activations.train, 2048, np.random.default_rng(0))
                dictionary.k = max(1, round(dictionary.metrics(sample)["l0"]))
            dictionary.trained_on_ |= self._source() | {
                "model_sketch": self.activations.model.sketch(self.activations.site)
            }
            if ranks.is_leader():
                dictionary.save(saved)
        if ranks.is_leader():
            checkpoint.unlink(missing_ok=True)
        return dictionary

    def run(self, dictionary: Any, folder: RunFolder) -> None:
        manifest, activations, pages = self.manifest(dictionary), self.activations, self._paged(dictionary)
        ranks.require_alike(
            lambda: digest(manifest | {"settings": manifest["settings"] | {"model": None}}), "model, text or options"
        )
        if ranks.broadcast(folder.has_finished(manifest)):
            if self.verbose:
                console.print(f"{folder.path} already holds this run.")
            return
        # Two checkpoints, while one replaces the other, are 12 floats for each weight of the decoder.
        size = dictionary.n_components * 48 * activations.shape[1] + len(pages) * BYTES_PER_FEATURE
        require_space(folder.path, size, "the model and its report", "Free some space, or choose another --out.")
        with folder.working(manifest) as unfinished:
            if unfinished:
                fill([activations], self.verbose)
                dictionary = self._fit(dictionary, folder)
            if unfinished and ranks.is_leader():
                write_json(folder.work / METRICS, metrics := self.evaluation.of(dictionary, self.verbose))
                described = zip(
                    pages.tolist(), describe_features(dictionary, activations, pages, self.verbose), strict=True
                )
                write_report(folder.work, manifest["settings"], metrics, dictionary.history_, described)
