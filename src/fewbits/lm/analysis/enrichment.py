"""Whether a feature is in more of a group's documents than their lengths explain. There are two tests.

Matched. Documents are put in strata by length. If the group makes no difference, the number of a stratum's documents
that have the feature and are in the group is hypergeometric. The test is of the sum over strata, as in Cochran, Mantel
and Haenszel's. Its normal approximation is far too bold for a rare feature at the levels that thousands of tests need,
so the tail is found by a saddlepoint approximation (Lugannani and Rice, with Daniels's second continuity correction).

Handicapped. Matching cannot see a topic that makes its documents longer than any others. But a document that is r times
as long is at most r times as likely to have a feature, if that depends only on nearby words. So this test gives the
group the benefit of all its extra length, and asks whether it still has too many of the feature's documents.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import bdtrc, erfcx, gammaln, log_ndtr

LEAST_Z = 1.0  # a smaller excess is given a p-value of 1, which it would reach in any adjustment
OPENING_TOKENS = 4  # they have so little context that most features cannot fire on them
N_QUANTILES = 1000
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


def length_advantage(lengths: np.ndarray, in_group: np.ndarray) -> float:
    """At least 1. Where the group's documents are the shorter, at any quantile, that is not counted."""
    usable = np.maximum(1, lengths - OPENING_TOKENS)
    quantiles = (np.arange(N_QUANTILES) + 0.5) / N_QUANTILES
    inside, outside = (np.quantile(usable[side], quantiles) for side in (in_group, ~in_group))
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
    """For each feature: its share of the group's documents and of the others, and each test's one-sided log p-value."""

    rate: np.ndarray
    other_rate: np.ndarray
    matched: np.ndarray
    handicapped: np.ndarray


class Presence:
    """Which features each document has, as a sparse (documents, features) matrix of ones."""

    def __init__(self, matrix: sparse.csr_array, lengths: np.ndarray, strata: np.ndarray) -> None:
        self.matrix, self.lengths, self.strata, self.sizes = matrix, lengths, strata, np.bincount(strata)
        self._everywhere = self._counts(np.arange(len(strata)))

    def _counts(self, documents: np.ndarray) -> np.ndarray:
        """(features, strata)"""
        places = self.strata[documents], documents
        chosen = sparse.csr_array((np.ones(len(documents), np.int64), places), (len(self.sizes), len(self.strata)))
        return (chosen @ self.matrix).toarray().T

    def _matched(self, in_group: np.ndarray, counts: np.ndarray) -> np.ndarray:
        inside = np.bincount(self.strata[in_group], minlength=len(self.sizes))
        shared = (inside > 0) & (inside < self.sizes)
        inside, sizes, present = inside[shared], self.sizes[shared], self._everywhere[:, shared]
        observed, share = counts[:, shared].sum(1), inside / sizes
        excess = observed - 0.5 - present @ share
        variance = (present * (sizes - present)) @ (share * (1 - share) / (sizes - 1))
        tested = excess > LEAST_Z * np.sqrt(variance)
        log_p = np.zeros(len(observed))
        if tested.any():
            log_p[tested] = log_tails(observed[tested], present[tested], inside, sizes)
        return log_p

    def enrichment(self, in_group: np.ndarray) -> Enrichment:
        counts = self._counts(np.flatnonzero(in_group))
        observed, total = counts.sum(1), self._everywhere.sum(1)
        n_inside, n_outside = np.count_nonzero(in_group), np.count_nonzero(~in_group)
        weight = n_inside * length_advantage(self.lengths, in_group)
        tails = bdtrc(observed - 1, total, weight / (weight + n_outside))
        handicapped = np.log(np.maximum(tails, np.finfo(float).tiny))
        rates = observed / n_inside, (total - observed) / n_outside
        return Enrichment(*rates, self._matched(in_group, counts), handicapped)
