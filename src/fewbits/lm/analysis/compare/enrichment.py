"""Whether a feature is in more of a group's documents than their lengths explain. There are two tests.

Matched. Documents are put in strata by length. If the group makes no difference, the number of a stratum's documents
that have the feature and are in the group is hypergeometric. The test is of the sum over strata, as in Cochran, Mantel
and Haenszel's. Its normal approximation gives a rare feature far too small a p-value at the levels that thousands of
tests need, so the tail is a saddlepoint approximation (Lugannani and Rice, with Daniels's continuity correction).

Length-bounded. Matching cannot see a topic that makes its documents longer than any others. But a document that is r
times as long is at most r times as likely to have a feature, if that depends only on nearby words. So this binomial
test gives the group the benefit of all its extra length, and asks whether it still has too many of the feature's
documents. Long documents may also differ in kind, so it is applied only where matching fails: to a feature that lies
mostly in documents too long to match, or that accounts for the group's extra length. Then length is its effect and not
its cause, and matching would take the effect away.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import bdtrc, erfcx, gammaln, log_ndtr
from scipy.stats import rankdata

LEAST_Z = 1.0  # a smaller excess is given a p-value of 1, which it would reach in any adjustment
OPENING_TOKENS = 4  # they have so little context that most features cannot fire on them
N_QUANTILES = 1000
OUTNUMBERED = 3  # a document is too long to match if those as long are this much commoner in its group
EQUAL_Z = 2.0  # below this in a rank-sum test, a group is taken to have the same lengths as the others
NEWTON_STEPS, LONGEST_STEP = 100, 1.0


def length_strata(lengths: np.ndarray) -> np.ndarray:
    """Numbers from 0. More documents could show a smaller bias, so they get narrower strata."""
    ratio = 1 + 2 / np.sqrt(len(lengths))
    return np.unique(np.floor(np.log(lengths) / np.log(ratio)), return_inverse=True)[1]


def matched_share(strata: np.ndarray, in_group: np.ndarray) -> float:
    """The share of the smaller side that has a partner of its length on the other."""
    inside, outside = (np.bincount(strata, side) for side in (in_group, ~in_group))
    return float(np.minimum(inside, outside).sum() / min(inside.sum(), outside.sum()))


def matched_lengths(lengths: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Where to cut each document so that all groups have the same distribution of lengths."""
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    members = [documents[np.argsort(lengths[documents], kind="stable")] for documents in members]
    cuts = lengths.copy()
    for documents in members:
        quantiles = (np.arange(len(documents)) + 0.5) / len(documents)
        cuts[documents] = np.min([lengths[other[(quantiles * len(other)).astype(int)]] for other in members], axis=0)
    return cuts


def length_advantage(lengths: np.ndarray, other_lengths: np.ndarray) -> float:
    """At least 1. Where the group's documents are the shorter, at any quantile, that is not counted."""
    quantiles = (np.arange(N_QUANTILES) + 0.5) / N_QUANTILES
    inside, outside = (np.quantile(side - OPENING_TOKENS, quantiles).clip(1) for side in (lengths, other_lengths))
    return float(np.maximum(inside, outside).sum() / outside.sum())


def _log_choose(n: np.ndarray, k: np.ndarray) -> np.ndarray:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def log_tails(observed: np.ndarray, present: np.ndarray, inside: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """log P(sum ≥ observed) for each feature, whose observed sum must be over half a document above its mean.

    Stratum s has sizes[s] documents, of which inside[s] are in the group and present[f, s] have feature f.
    """
    lowest = np.maximum(0, present + inside - sizes).ravel()
    n_values = np.minimum(present, inside).ravel() - lowest + 1
    # Every value that each feature's count can take in each stratum, end to end.
    firsts = np.cumsum(n_values) - n_values
    cells = np.repeat(np.arange(len(n_values)), n_values)
    values = np.arange(len(cells)) - firsts[cells] + lowest[cells]
    features, strata = np.divmod(cells, len(sizes))
    have = present.ravel()[cells]
    log_masses = _log_choose(have, values) + _log_choose(sizes[strata] - have, inside[strata] - values)
    log_masses -= _log_choose(sizes, inside)[strata]

    def cumulants(tilt: np.ndarray) -> list[np.ndarray]:
        """The cumulant generating function of each sum, and its first two derivatives."""
        exponents = log_masses + tilt[features] * values
        largest = np.maximum.reduceat(exponents, firsts)
        weights = np.exp(exponents - largest[cells])
        totals = np.add.reduceat(weights, firsts)
        means = np.add.reduceat(weights * values, firsts) / totals
        variances = np.add.reduceat(weights * (values - means[cells]) ** 2, firsts) / totals
        return [terms.reshape(present.shape).sum(1) for terms in (largest + np.log(totals), means, variances)]

    target, tilt = observed - 0.5, np.zeros(len(observed))
    for _ in range(NEWTON_STEPS):
        generating, mean, variance = cumulants(tilt)
        if np.abs(target - mean).max(initial=0) < 1e-4:
            break
        tilt += np.clip((target - mean) / variance, -LONGEST_STEP, LONGEST_STEP)
    w = np.sqrt(2 * (tilt * target - generating))
    u = 2 * np.sinh(tilt / 2) * np.sqrt(variance)
    mills_ratio = np.sqrt(np.pi / 2) * erfcx(w / np.sqrt(2))
    return log_ndtr(-w) + np.log1p((1 / u - 1 / w) / mills_ratio)


@dataclass
class Enrichment:
    """For each feature: its share of the group's documents and of the others, and the one-sided log p-value."""

    rate: np.ndarray
    other_rate: np.ndarray
    log_p: np.ndarray


class Presence:
    """Which features each document has, as a sparse (documents, features) matrix of ones."""

    def __init__(self, matrix: sparse.csr_array, strata: np.ndarray) -> None:
        self.matrix, self.strata, self.sizes = matrix, strata, np.bincount(strata)
        self._everywhere = self._counts(np.ones(len(strata), bool))

    def _counts(self, chosen: np.ndarray) -> np.ndarray:
        """(features, strata)"""
        documents = np.flatnonzero(chosen)
        entries = np.ones(len(documents), np.int64), (self.strata[documents], documents)
        return (sparse.csr_array(entries, (len(self.sizes), len(self.strata))) @ self.matrix).toarray().T

    def _with_rates(self, in_group: np.ndarray, counts: np.ndarray, log_p: np.ndarray) -> Enrichment:
        return Enrichment(counts / in_group.sum(), (self._everywhere.sum(1) - counts) / (~in_group).sum(), log_p)

    def matched(self, in_group: np.ndarray) -> Enrichment:
        counts, inside = self._counts(in_group), np.bincount(self.strata[in_group], minlength=len(self.sizes))
        shared = (inside > 0) & (inside < self.sizes)
        inside, sizes, present = inside[shared], self.sizes[shared], self._everywhere[:, shared]
        observed, share = counts[:, shared].sum(1), inside / sizes
        excess = observed - 0.5 - present @ share
        variance = (present * (sizes - present)) @ (share * (1 - share) / (sizes - 1))
        tested = excess > LEAST_Z * np.sqrt(variance)
        log_p = np.zeros(len(observed))
        if tested.any():
            log_p[tested] = log_tails(observed[tested], present[tested], inside, sizes)
        return self._with_rates(in_group, counts.sum(1), log_p)

    def _length_z(self, in_group: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """For each feature, among the documents that lack it: how much longer the group's are, by a rank-sum test."""
        ranks = rankdata(lengths)
        terms = np.column_stack([np.ones(len(ranks)), in_group, ranks, ranks**2, ranks * in_group])
        n, n_inside, total, squares, rank_sum = (terms.sum(0) - self.matrix.T @ terms).T
        n = n.clip(min=2)
        variance = n_inside * (n - n_inside) / (n * (n - 1)) * (squares - total**2 / n)
        return (rank_sum - n_inside * total / n) / np.sqrt(variance.clip(min=1e-9))

    def length_bounded(self, in_group: np.ndarray, lengths: np.ndarray) -> Enrichment:
        inside, outside = (np.sort(lengths[side]) for side in (in_group, ~in_group))
        as_long_inside, as_long_outside = (1 - side.searchsorted(lengths) / len(side) for side in (inside, outside))
        too_long = in_group & (as_long_inside >= OUTNUMBERED * as_long_outside)
        observed = self._counts(in_group).sum(1)
        is_unmatched = 2 * self._counts(too_long).sum(1) > observed
        explains_length = np.abs(self._length_z(in_group, lengths)) < EQUAL_Z
        tested = is_unmatched | explains_length
        weight = len(inside) * length_advantage(inside, outside)
        tails = bdtrc(observed - 1, self._everywhere.sum(1), weight / (weight + len(outside)))
        return self._with_rates(in_group, observed, np.log(np.maximum(tails, np.finfo(float).tiny)) * tested)
