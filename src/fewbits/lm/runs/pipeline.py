"""From harvests to runs: each dictionary is trained if need be, measured, and written up."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fewbits.dictionary.base import Dictionary
from fewbits.estimator import load_model
from fewbits.io.model_files import FORMAT_VERSION, digest
from fewbits.io.outputs import Json, require_space, write_json
from fewbits.lm.activations.store import Activations, fill
from fewbits.lm.analysis.evaluate import beside_model, evaluate, evaluate_together, prepared
from fewbits.lm.analysis.examples import describe_features
from fewbits.lm.analysis.firings import Firings
from fewbits.lm.analysis.interventions import PlacedDictionary
from fewbits.lm.analysis.splicing import SplicedLoss
from fewbits.lm.models.sites import DictionarySite, describe_place
from fewbits.lm.runs.folder import METRICS, MODEL, RunFolder
from fewbits.lm.runs.run import Run, carry_labels
from fewbits.reports.features import BYTES_PER_FEATURE, write_report
from fewbits.runtime.errors import InputError
from fewbits.runtime.progress import console, progress
from fewbits.sae.base import LearnedDictionary
from fewbits.sae.fitting import fit_together
from fewbits.training import ranks
from fewbits.training.checkpoints import remove_checkpoint
from fewbits.training.streams import StoredRows, Stream

LEAST_TOKENS = 1000
MOST_PAGES = 2**16
CHECKPOINT = "checkpoint.safetensors"


@dataclass
class Job:
    """One run to make. `name` is its folder within a sweep, and `stream` is for text that is not all harvested."""

    name: str
    dictionary: Dictionary
    activations: Activations
    stream: Stream | None
    folder: RunFolder

    @property
    def n_features(self) -> int:
        return self.dictionary.get_params()["n_components"]

    @property
    def source(self) -> Stream:
        harvest, targets = self.activations, self.activations.targets
        stored = StoredRows(harvest.train, None if targets is None else targets.train, harvest.key)
        return stored if self.stream is None else self.stream


@dataclass
class Pipeline:
    """`harvests` are of one corpus. `settings` are the options that all the runs share."""

    harvests: list[Activations]
    site: DictionarySite
    settings: Json
    pages: list[int] | None
    verbose: bool
    n_made: int = 0

    @cached_property
    def loss(self) -> SplicedLoss:
        return SplicedLoss(self.harvests[0].model, self.harvests[0].corpus)

    def _paged(self, job: Job) -> np.ndarray:
        if self.pages is None:
            return np.arange(min(job.n_features, MOST_PAGES))
        chosen = np.unique(self.pages)
        if chosen.dtype.kind not in "iu" or chosen[0] < 0 or chosen[-1] >= job.n_features:
            raise InputError(f"pages must be numbers of features, from 0 to {job.n_features - 1}.")
        return chosen

    def check(self, job: Job) -> None:
        fitted = job.dictionary.__sklearn_is_fitted__()
        if not fitted and isinstance(job.dictionary, LearnedDictionary):
            job.dictionary.check_options(job.activations.shape[1])
        least = max(LEAST_TOKENS, 0 if fitted else job.n_features)
        advice = "Give more text, or ask for fewer --components."
        job.activations.corpus.check_enough(least, advice=advice, n_train=len(job.source))
        self._paged(job)

    def _origin(self, job: Job) -> Json:
        model = job.activations.model
        place = {"model": model.name, "layer": job.activations.site.layer, "site": self.site}
        return (
            place | self.settings | {"tokens": len(job.activations), "dtype": str(model.dtype).removeprefix("torch.")}
        )

    def manifest(self, job: Job) -> Json:
        """Two calls ask for the same run if they have the same manifest."""
        settings = self._origin(job)
        for name, value in job.dictionary.stored_options().items():
            if name not in ("verbose", "device", "init") and (name, value) != ("coder", "encoder"):
                settings[name] = value.item() if isinstance(value, np.generic) else value
        manifest = {"format_version": FORMAT_VERSION, "activations": job.activations.key, "settings": settings}
        if job.stream is not None:
            manifest["stream"], settings["streamed_tokens"] = job.stream.key, len(job.stream)
        if job.dictionary.__sklearn_is_fitted__():
            settings["dictionary"] = digest(None, job.dictionary.contents()[1])[:16]
        if self.pages is not None:
            settings["pages"] = digest(self._paged(job))[:16]
        return manifest

    def _fit(self, jobs: list[Job]) -> None:
        """Leaves each one's weights in its work folder."""
        checkpoint = jobs[0].folder.work / CHECKPOINT
        # All or none, so that a resumed run meets the checkpoint of the same dictionaries.
        if not ranks.broadcast(all((job.folder.work / MODEL).exists() for job in jobs)):
            untrained = [job for job in jobs if not job.dictionary.__sklearn_is_fitted__()]
            learned = [job.dictionary for job in untrained if isinstance(job.dictionary, LearnedDictionary)]
            if learned:
                fit_together(learned, [job.source for job in untrained], checkpoint)
            elif untrained:
                untrained[0].dictionary.fit(untrained[0].activations.train)
            for job in jobs if ranks.is_leader() else ():
                sketch = job.activations.model.sketch(job.activations.site)
                job.dictionary.trained_on_ |= self._origin(job) | {"model_sketch": sketch}
                job.dictionary.save(job.folder.work / MODEL)
        elif ranks.is_leader():
            for job in jobs:
                saved = load_model(job.folder.work / MODEL)
                assert isinstance(saved, Dictionary)
                device = {name: value for name, value in job.dictionary.get_params().items() if name == "device"}
                job.dictionary = saved.set_params(**device)
        if ranks.is_leader():
            remove_checkpoint(checkpoint)

    def _report(self, job: Job, settings: Json) -> None:
        activations, pages, work = job.activations, self._paged(job), job.folder.work
        placed = PlacedDictionary(activations.model, job.dictionary, activations.site.layer, self.site)
        metrics = evaluate(placed, activations, self.loss, self.verbose)
        write_json(work / METRICS, metrics)
        firings = Firings(prepared(beside_model(placed)).transform, activations, pages, self.verbose)
        described = zip(
            pages.tolist(), describe_features(placed, activations, firings, pages, self.verbose), strict=True
        )
        labels = carry_labels(job.folder.path, work, job.dictionary)
        place = describe_place([placed.layer], self.site)
        history = job.dictionary.history_
        write_report(
            work, settings, metrics, history, described, place=place, dictionary=labels.dictionary, run_name=job.name
        )

    def run(self, jobs: Sequence[Job]) -> None:
        """Make the runs that their folders do not hold yet. Several are trained side by side, from one stream."""
        waiting = []
        with ExitStack() as folders:
            for job in jobs:
                manifest = self.manifest(job)
                anywhere = manifest | {
                    "settings": manifest["settings"] | {"model": None}
                }  # its path may differ by node
                ranks.require_alike(partial(digest, anywhere), "model, text or options")
                if ranks.broadcast(job.folder.has_finished(manifest)):
                    self._say(f"{job.folder.path} already holds this run.")
                    continue
                # Two checkpoints, while one replaces the other, are 12 floats for each weight of the decoder.
                size = job.n_features * 48 * job.activations.shape[1] + len(self._paged(job)) * BYTES_PER_FEATURE
                advice = "Free some space, or choose another --out."
                require_space(job.folder.path, size * len(jobs), "the model and its report", advice)
                if folders.enter_context(job.folder.working(manifest)):
                    waiting.append((job, manifest["settings"]))
            if not waiting:
                return
            self.n_made += len(waiting)
            fill(self.harvests, self.verbose)
            if names := ", ".join(job.name for job, _ in waiting if job.name):
                self._say(f"Run {names}")
            self._fit([job for job, _ in waiting])
            for job, settings in waiting if ranks.is_leader() else ():
                self._report(job, settings)

    def _say(self, message: str) -> None:
        if self.verbose:
            console.print(message)

    def replace_all(self, runs: Sequence[Run]) -> Json:
        """The figures with the MLPs of all these transcoders replaced at once."""
        harvests = {harvest.site.layer: harvest for harvest in self.harvests}
        with progress("Replacing every MLP", self.verbose) as update:
            return evaluate_together([(run.placed, harvests[run.settings["layer"]]) for run in runs], self.loss, update)
