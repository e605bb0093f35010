"""Why a model gives a token: attribution to features, checked by taking them away.

1. One backward pass gives each active feature's attribution, gradient × activation, at each position.
2. The most promising are taken away one at a time in the real model, and the effect is measured.
3. The reconstruction error gets the same two figures, to show what the features leave out.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fewbits.io.outputs import Location, claim, write_text
from fewbits.lm.analysis.interventions import PlacedDictionary
from fewbits.lm.models.protocol import LanguageModel
from fewbits.lm.models.sites import FINAL, Site, describe_place
from fewbits.lm.models.tokenizers import Prompt, Tokenizer, piece_labels, whole_characters
from fewbits.reports.catalogue import Catalogue
from fewbits.reports.explanation import explanation_page
from fewbits.reports.page import PAGE_SUFFIXES, framed, written_by
from fewbits.runtime.errors import InputError
from fewbits.runtime.threads import blocks

BY_BOUND = 4  # one candidate in this many is chosen by the bound on its attribution, activation × the gradient's length
BATCH_TOKENS = 1024
LIKELIEST = 5
HUGE_LOGIT = 300
FAR_LIKELIER = 3  # nats
LONGEST_PROMPT = 8192
COLUMNS = ["layer", "position", "feature", "label", "activation", "attribution", "measured"]


@dataclass(repr=False, eq=False)
class Explanation:
    """`table` has the measured features, largest effect first, and `errors` each layer's reconstruction error.

    measured is the fall in log p(target) − log p(versus) when that feature alone is taken away at that position.
    `note` says if the target seems to lack its leading space.
    """

    model: str
    tokens: list[str]
    target: str
    versus: str | None
    probability: float
    versus_probability: float | None
    likeliest: dict[str, float]
    table: pd.DataFrame
    errors: pd.DataFrame
    n_active: int
    place: str
    note: str
    _catalogues: dict[int, Catalogue]
    _without: pd.Series  # the target's probability without each row's feature

    @property
    def error_share(self) -> float:
        """The reconstruction error's share of the attribution, averaged over the layers."""
        return float(self.errors["share"].mean())

    def _page(self) -> str:
        names = "model", "place", "target", "versus", "probability", "versus_probability", "n_active", "note"
        facts = {name: getattr(self, name) for name in names}
        facts |= {"likeliest": list(self.likeliest.items()), "errors": self.errors.to_dict("records")}
        facts["token_labels"] = piece_labels(self.tokens)
        return explanation_page(facts, self.table.assign(without=self._without), self.tokens, self._catalogues)

    def save(self, path: Location, *, overwrite: bool = False) -> Path:
        """Write one self-contained page. Without `overwrite`, only an earlier explanation is replaced."""
        with claim(path, overwrite=overwrite or written_by("explain"), suffixes=PAGE_SUFFIXES) as target:
            write_text(target, self._page())
        return target

    def _repr_html_(self) -> str:
        return framed(self._page())

    def __repr__(self) -> str:
        heading = f"p({self.target!r}) = {self.probability:.3g}"
        return "\n".join(filter(None, [heading, self.note, self.table.head(10).to_string(index=False)]))


def _continuation(tokenizer: Tokenizer, prompt: Prompt, name: str, text: object) -> list[int]:
    """The tokens of `text` as it would follow the prompt, which some tokenizers spell otherwise than on its own."""
    if not isinstance(text, str) or not text:
        raise InputError(f"{name} must be some text, such as ' she', not {text!r}.")
    text = whole_characters(text)
    expected = tokenizer.decode(prompt.ids) + text
    for anchor in "", "a", "\n":
        lead, whole = tokenizer.encode([anchor, anchor + text], markers=prompt.is_chat)
        ids = whole.ids[len(lead.ids) :].tolist()
        if ids and tokenizer.decode(prompt.ids + ids) == expected:
            return ids
    raise InputError(f"the {name} {text!r} cannot be spelled in this model's tokens. Choose another.")


def _merges_final_space(tokenizer: Tokenizer, prompt: Prompt, text: object) -> bool:
    """Whether the prompt's last space would be one token with the start of `text`, as in "because " and "she"."""
    if not isinstance(text, str) or not text[:1].strip() or not prompt.text[1:].endswith(" "):
        return False
    joined = tokenizer.encode_prompt(prompt.text + whole_characters(text), prompt.is_chat)
    return joined.ids[: len(prompt.ids)] != prompt.ids


def _missing_space_note(tokenizer: Tokenizer, prompt: Prompt, logits: Tensor, text: str, ids: list[int]) -> str:
    """A word without its space is another token. That may be meant, as for the rest of a word."""
    if not text[:1].isalpha() or prompt.text[-1].isspace():
        return ""
    anchor, anchored = tokenizer.encode(["a", "a " + whole_characters(text)])
    spaced = anchored.ids[len(anchor.ids) :][:1].tolist()
    starts_word = "".join(tokenizer.spell(spaced))[1:].isalpha()
    if starts_word and logits[spaced[0]] - logits[ids[0]] > FAR_LIKELIER:
        return f"{text!r} is joined to the prompt with no space. As a new word, {' ' + text!r}, it is far likelier."
    return ""


class _Metric:
    """log p of the target, and of its rival. One of several tokens is fed back, so it needs a row of its own."""

    def __init__(self, model: LanguageModel, prompt: list[int], continuations: list[list[int]]) -> None:
        self.model, self.n_prompt, self.continuations = model, len(prompt), continuations
        longest = max(map(len, continuations))
        rows = [prompt + (ids + [model.start_token] * longest)[: longest - 1] for ids in continuations]
        self.ids = torch.tensor(rows if longest > 1 else rows[:1])

    def log_probabilities(self, predicting: Tensor) -> Tensor:
        """(trials, continuations), from the final site of trials × the rows of `ids`, from the prompt's end on."""
        every = self.model.head(predicting.flatten(0, 1)).log_softmax(-1)
        every = every.view(-1, len(self.ids), predicting.shape[1], every.shape[-1])
        sums = [
            every[:, row % len(self.ids), range(len(ids)), ids].sum(-1) for row, ids in enumerate(self.continuations)
        ]
        return torch.stack(sums, 1)


def _contrast(log_probabilities: Tensor) -> Tensor:
    return log_probabilities[:, 0] - log_probabilities[:, 1:].sum(1)


class _Layer:
    """One dictionary's features on the prompt. Position 0 is an attention sink, and has none."""

    def __init__(self, placed: PlacedDictionary, clean: dict[Site, Tensor], gradient: Tensor, metric: _Metric) -> None:
        self.placed, self.metric, self.stream = placed, metric, clean[placed.entry].detach()
        inputs, outputs = (clean[site][0, 1 : metric.n_prompt].detach() for site in (placed.reads, placed.writes))
        codes, rebuilt = placed.dictionary.reconstruct(inputs.cpu().numpy())
        self.error = outputs - outputs.new_tensor(rebuilt)
        self.error_attribution = float((self.error * gradient[1:]).sum(1).abs().sum())
        entries = codes.tocoo()
        positions = entries.row + 1
        atoms, gradients = placed.atoms(entries.col), gradient[positions]
        slopes = torch.linalg.vecdot(atoms, gradients).cpu().numpy()
        lengths = atoms.norm(dim=1) * gradients.norm(dim=1)
        self.active = pd.DataFrame(
            {
                "layer": placed.layer,
                "position": positions.astype(np.int64),
                "feature": entries.col.astype(np.int64),
                "activation": entries.data.astype(float),
                "attribution": entries.data * slopes.astype(float),
                "bound": entries.data * lengths.cpu().numpy(),
            }
        )

    def _without(self, removed: Tensor) -> Tensor:
        """The final site from the prompt's end on, where `removed` (trials, prompt, width) is taken away."""
        metric, n_trials = self.metric, len(removed)
        removed = torch.nn.functional.pad(removed, (0, 0, 0, metric.ids.shape[1] - metric.n_prompt))
        edits = {self.placed.writes: lambda values: values - removed.repeat_interleave(len(metric.ids), 0)}
        final = self.placed.rerun(metric.ids.repeat(n_trials, 1), self.stream.repeat(n_trials, 1, 1), edits)
        return final[:, metric.n_prompt - 1 :]

    def ablate(self, rows: pd.DataFrame) -> Tensor:
        """The log-probabilities without each of these features, and last without the error."""
        activations = self.error.new_tensor(rows["activation"].tolist())
        written = activations[:, None] * self.placed.atoms(rows["feature"].to_numpy())
        positions, results = rows["position"].tolist(), []
        for part in blocks(len(rows) + 1, max(1, BATCH_TOKENS // self.metric.ids.numel())):
            removed = self.error.new_zeros(part.stop - part.start, self.metric.n_prompt, self.error.shape[1])
            removed[range(len(positions[part])), positions[part]] = written[part]
            if part.stop > len(rows):
                removed[-1, 1:] = self.error
            # In blocks too, since a long target has a whole row of logits for each of its tokens.
            results.append(self.metric.log_probabilities(self._without(removed)))
        return torch.cat(results)


def _candidates(active: pd.DataFrame, n: int) -> pd.DataFrame:
    """A large feature can matter though the gradient along it is small, since its removal is no small step."""
    by_attribution = active["attribution"].abs().nlargest(n - n // BY_BOUND).index
    by_bound = active["bound"].drop(by_attribution).nlargest(n // BY_BOUND).index
    return active.loc[by_attribution.union(by_bound)]


def _rounding_as_pytorch_does(logits: Tensor, model: LanguageModel) -> AbstractContextManager[object]:
    """Huge logits, such as Pythia's, lose 0.001 nats to rounding. The slower products then agree with a user's hook."""
    is_sensitive = model.dtype == torch.float32 and logits.abs().max() > HUGE_LOGIT
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None) if is_sensitive else nullcontext()


def _check_length(model: LanguageModel, n_tokens: int) -> None:
    if n_tokens > (most := min(model.max_context or LONGEST_PROMPT, LONGEST_PROMPT)):
        raise InputError(f"the prompt and target have {n_tokens:,} tokens, and the most is {most:,}. Shorten them.")


def _attribute(placements: list[PlacedDictionary], metric: _Metric) -> tuple[Tensor, list[_Layer]]:
    """The unchanged log-probabilities, and every layer's attributions, from one backward pass."""
    shifts: dict[Site, Tensor] = {}

    def shifted(site: Site) -> Callable[[Tensor], Tensor]:
        return lambda values: values + shifts.setdefault(site, torch.zeros_like(values, requires_grad=True))

    read = {FINAL, *(site for placed in placements for site in (placed.reads, placed.writes, placed.entry))}
    edits = {placed.writes: shifted(placed.writes) for placed in placements}
    clean = metric.model.run(metric.ids, read, edits, grad=True).activations
    with torch.enable_grad():
        unchanged = metric.log_probabilities(clean[FINAL][:, metric.n_prompt - 1 :])
        gradients = torch.autograd.grad(_contrast(unchanged), [shifts[placed.writes] for placed in placements])
    on_prompt = [gradient.sum(0)[: metric.n_prompt] for gradient in gradients]
    layers = [_Layer(placed, clean, gradient, metric) for placed, gradient in zip(placements, on_prompt)]
    return unchanged.detach(), layers


def explain(
    layers: Sequence[tuple[PlacedDictionary, Catalogue]], prompt: Prompt, target: str | None, versus: str | None, n: int
) -> Explanation:
    """`layers` has at most one dictionary for each layer of one model."""
    placements = [placed for placed, _ in layers]
    model = placements[0].model
    tokenizer = model.tokenizer
    if len(prompt.ids) < 2:
        raise InputError("the prompt is empty, so no feature is active on it.")
    if target and _merges_final_space(tokenizer, prompt, target):
        # A model has hardly seen that space as a token of its own.
        prompt = tokenizer.encode_prompt(prompt.text[:-1], prompt.is_chat)
        target, versus = " " + target, f" {versus}" if versus else versus
    _check_length(model, len(prompt.ids))
    last = model.run(torch.tensor([prompt.ids]), [FINAL]).activations[FINAL][:, -1]
    logits = model.head(last)[0]
    chances, likeliest = logits.softmax(-1).topk(LIKELIEST)
    names = dict(zip(likeliest.tolist(), tokenizer.names(likeliest.tolist())))

    rival = None if versus is None else _continuation(tokenizer, prompt, "rival", versus)
    if target is None:
        target_ids = next([token] for token in names if [token] != rival)
        target = names[target_ids[0]]
    else:
        target_ids = _continuation(tokenizer, prompt, "target", target)
    if target_ids == rival:
        raise InputError("the target and its rival are the same. Give --versus another token.")
    note = _missing_space_note(tokenizer, prompt, logits, target, target_ids)
    if versus and rival:
        note = note or _missing_space_note(tokenizer, prompt, logits, versus, rival)
    metric = _Metric(model, prompt.ids, [target_ids, rival] if rival else [target_ids])
    _check_length(model, metric.ids.shape[1])

    unchanged, attributed = _attribute(placements, metric)
    active = pd.concat([layer.active for layer in attributed], ignore_index=True)
    candidates = _candidates(active, n)
    tables, errors = [], []
    for layer, (placed, catalogue) in zip(attributed, layers):
        rows = candidates[candidates["layer"] == placed.layer]
        with _rounding_as_pytorch_does(logits, model):
            ablated = layer.ablate(rows)
        *measured, of_error = (_contrast(unchanged) - _contrast(ablated)).tolist()
        labels = [catalogue.titles.get(feature, "") for feature in rows["feature"].tolist()]
        tables.append(rows.assign(label=labels, measured=measured, without=ablated[:-1, 0].exp().tolist()))
        total = layer.error_attribution + layer.active["attribution"].abs().sum()
        errors.append({"layer": placed.layer, "share": layer.error_attribution / (total or 1), "measured": of_error})
    table = pd.concat(tables).sort_values("measured", key=np.abs, ascending=False, ignore_index=True)
    probabilities = unchanged[0].exp().tolist()
    return Explanation(
        model=model.name,
        tokens=prompt.pieces,
        target=target,
        versus=versus,
        probability=probabilities[0],
        versus_probability=probabilities[1] if rival else None,
        likeliest=dict(zip(names.values(), chances.tolist())),
        table=table[COLUMNS],
        errors=pd.DataFrame(errors),
        n_active=len(active),
        place=describe_place([placed.layer for placed in placements], placements[0].site),
        note=note,
        _catalogues={placed.layer: catalogue for placed, catalogue in layers},
        _without=table["without"],
    )
