"""First weights: atoms spread over the data as by k-means++, an encoder that is their dual, and a skip."""

import numpy as np
import scipy.linalg

from fewbits.dictionary.codes import unit_rows
from fewbits.dictionary.metrics import ordinary_rows, squared_distances
from fewbits.kernels.lanes import aligned_zeros
from fewbits.runtime.threads import blocks, map_blocks
from fewbits.sae.backends.choose import primitives_for, worth_a_shortlist
from fewbits.sae.backends.protocol import squared_lengths
from fewbits.sae.state import Scaling, Shard, Snapshot, State, Weights
from fewbits.training.streams import Array

HUGE_ROW = 4  # times the usual length; longer rows weigh as if they were this long
ROUNDS = 6
RIDGE = 0.3  # of the mean variance, so that whitening does not blow up empty directions
SKIP_RIDGE = 1e-3
LEAST_RESIDUAL = 0.03  # of the targets' scale, in case the skip leaves nothing
MOST_SPREAD = 16384  # choosing costs rows x atoms, so the atoms past this many are sampled evenly
BLOCK_FEATURES = 4096  # each block has its own random numbers, so that a shard can make just its own atoms


def centre_and_scale(sample: np.ndarray) -> tuple[np.ndarray, float]:
    """(sample - centre) / scale has mean 0 and mean square 1 over all rows but the few huge ones."""
    ordinary = sample[ordinary_rows(sample)]
    centre = ordinary.mean(axis=0, dtype=np.float64)
    return centre, float(np.sqrt(squared_distances(ordinary, centre).sum() / ordinary.size)) or 1.0


def _normalised(rows: np.ndarray, mean: np.ndarray, scale: float) -> np.ndarray:
    precision = np.result_type(rows.dtype, np.float32)
    centred = rows - mean.astype(precision)
    centred /= scale
    return np.ascontiguousarray(centred, np.float32)


def row_weights(x: Array, y: Array | None = None, target_variance: float = 1.0) -> Array:
    """Each row's weight in the loss: 1, unless its input or its target is huge."""
    sizes = squared_lengths(x) / x.shape[1]
    if y is not None:
        sizes = sizes.clip(min=squared_lengths(y) / (y.shape[1] * target_variance))
    return 1 / (sizes / HUGE_ROW**2).clip(min=1)


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    out = aligned_zeros((len(a), b.shape[1]), np.result_type(a, b))
    map_blocks(lambda rows: np.matmul(a[rows], b, out=out[rows]), len(a), 256)
    return out


def direction_precision(sample: np.ndarray) -> np.ndarray:
    """The inverse of the regularised covariance of the rows' directions."""
    directions = unit_rows(sample)
    dim = sample.shape[1]
    covariance = product(directions.T, directions) * (dim / len(sample))
    covariance.flat[:: dim + 1] += RIDGE + dim / len(sample)
    return np.ascontiguousarray(scipy.linalg.inv(covariance, assume_a="pos"), np.float32)


def duals(atoms: np.ndarray, inverse_covariance: np.ndarray) -> np.ndarray:
    """Encoder rows that measure the likeness to each atom in whitened space."""
    rows = product(atoms, inverse_covariance)
    rows /= np.sqrt(np.maximum(np.einsum("ij,ij->i", rows, atoms), 1e-30))[:, None]
    return rows


def _best_match(points: np.ndarray, readers: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Each point's largest product with a reader, or 0. Many are scored in 8 bits, as in a step."""
    shortlisted = worth_a_shortlist(len(readers), points.shape[1], 1)
    ops = primitives_for("cpu", 1, spread if shortlisted else None, training=True)
    starts, _, values = ops.candidates(points, readers, np.zeros(len(readers), np.float32), 1)
    best = np.zeros(len(points), np.float32)
    best[np.diff(starts) > 0] = values
    return best


def _spread_rows(
    sample: np.ndarray, inverse_covariance: np.ndarray, n_atoms: int, generator: np.random.Generator
) -> np.ndarray:
    """Rows sampled, in rounds, by their squared distance in whitened space from the rows chosen before."""
    distances, spread = np.ones(len(sample)), column_spread(sample)
    points = unit_rows(sample)
    readers = duals(points, inverse_covariance)
    points /= np.maximum(np.einsum("ij,ij->i", readers, points), 1e-30)[:, None]
    chosen: list[int] = []
    totals = np.unique(np.geomspace(1 / 16, 1, ROUNDS) * min(n_atoms, len(sample), MOST_SPREAD) // 1).astype(int)
    for total in totals:
        if total > len(chosen):
            keys = generator.exponential(size=len(sample)) / (distances + 1e-9)
            keys[chosen] = np.inf
            added = np.argsort(keys)[: total - len(chosen)]
            chosen += added.tolist()
            if total == totals[-1]:
                break
            nearest = _best_match(points, readers[added], spread)
            distances = np.minimum(distances, np.maximum(1 - nearest, 0))
    return np.array(chosen, int)


def spread_atoms(x: np.ndarray, precision: np.ndarray, shard: Shard, seed: int) -> np.ndarray:
    """This shard's unit atoms: rows of x that lie far apart, and then any rows."""
    chosen = _spread_rows(x, precision, shard.total, np.random.default_rng(seed))
    dim = x.shape[1]
    atoms = aligned_zeros((shard.stop - shard.start, dim), np.float32)
    for block in blocks(shard.total, BLOCK_FEATURES):
        start, stop = max(block.start, shard.start), min(block.stop, shard.stop)
        if start >= stop:
            continue
        generator = np.random.default_rng([seed, block.start])
        rows = generator.integers(len(x), size=block.stop - block.start)
        n_chosen = len(chosen[block])
        rows[:n_chosen] = chosen[block]
        # Noise parts copies of one row, and gives a zero row a direction.
        noise = generator.standard_normal((len(rows), dim), np.float32) / np.float32(np.sqrt(dim))
        noise[:n_chosen] *= 0.1
        block_atoms = unit_rows(unit_rows(x[rows]) + noise)
        atoms[start - shard.start : stop - shard.start] = block_atoms[start - block.start : stop - block.start]
    return atoms


def _inverse_covariance(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    covariance = product(x.T * weights, x).astype(np.float64) / len(x)
    covariance.flat[:: x.shape[1] + 1] += SKIP_RIDGE + 0.1 * (x.shape[1] / len(x)) ** 2
    return np.ascontiguousarray(scipy.linalg.inv(covariance, assume_a="pos"), np.float32)


def scaling_and_skip(inputs: np.ndarray, targets: np.ndarray | None, skip: bool) -> tuple[Scaling, np.ndarray | None]:
    """With a skip, solved by least squares, targets are scaled so that what it leaves has variance 1."""
    input_mean, input_scale = centre_and_scale(inputs)
    if targets is None:
        return Scaling(input_mean, input_scale, input_mean, input_scale), None
    target_mean, target_scale = centre_and_scale(targets)
    if not skip:
        return Scaling(input_mean, input_scale, target_mean, target_scale), None
    x, y = _normalised(inputs, input_mean, input_scale), _normalised(targets, target_mean, target_scale)
    weights = row_weights(x, y)
    matrix = product(product(y.T * weights, x) / len(x), _inverse_covariance(x, weights))
    left = max(centre_and_scale(y - product(x, matrix.T))[1], LEAST_RESIDUAL)
    return Scaling(input_mean, input_scale, target_mean, target_scale * left, left**-2), matrix / left


def _unbiased(encoder: np.ndarray, decoder: np.ndarray, skip: np.ndarray | None) -> Weights:
    n_features, dim = decoder.shape
    return Weights(
        encoder=encoder,
        encoder_bias=np.zeros(n_features, np.float32),
        threshold=np.zeros(n_features, np.float32),
        decoder=decoder,
        decoder_bias=np.zeros(dim, np.float32),
        skip=skip,
    )


def random_weights(n_features: int, scaling: Scaling, skip: np.ndarray | None, seed: int) -> Weights:
    """Random atoms, with an encoder that is tied to them if the widths allow."""
    encoder, decoder = (
        unit_rows(np.random.default_rng(seed).standard_normal((n_features, len(mean)), np.float32))
        for mean in (scaling.input_mean, scaling.target_mean)
    )
    return _unbiased(encoder, decoder, skip)


def first_snapshot(
    inputs: np.ndarray,
    targets: np.ndarray | None,
    shard: Shard,
    seed: int,
    skip: bool = False,
    given: tuple[Scaling, Weights, float] | None = None,
) -> Snapshot:
    """A trainer before any step, from a sample. `given` are a scaling, weights and a penalty to start from.

    Without them, a transcoder's decoder is left at 0, for `Trainer.seed_decoder`.
    """
    scaling, matrix = (given[0], given[1].skip) if given else scaling_and_skip(inputs, targets, skip)
    x = _normalised(inputs, scaling.input_mean, scaling.input_scale)
    n_features, n_inputs, n_targets = shard.stop - shard.start, x.shape[1], len(scaling.target_mean)
    precision = direction_precision(x)
    if given:
        weights = given[1]
    else:
        atoms = spread_atoms(x, precision, shard, seed)
        decoder = atoms if targets is None else aligned_zeros((n_features, n_targets), np.float32)
        weights = _unbiased(duals(atoms, precision), decoder, matrix)

    def zeros(*shape: int) -> np.ndarray:
        return aligned_zeros(shape, np.float32)

    state = State(
        **weights.arrays(),
        encoder_moments=zeros(n_features, 2, n_inputs),
        encoder_bias_moments=zeros(n_features, 2, 1),
        threshold_moments=zeros(n_features, 2, 1),
        decoder_moments=zeros(n_features, 2, n_targets),
        decoder_bias_moments=zeros(1, 2, n_targets),
        steps=zeros(n_features),
        silence=zeros(n_features),
        step=zeros(),
        rate=zeros(),
        dead_after=zeros(),
        young_for=np.ones((), np.float32),
        alpha=np.array(given[2] if given else 1, np.float32),
        excess=zeros(),
        spread=column_spread(x),
        precision=precision,
        skip_precision=None if matrix is None else _inverse_covariance(x, row_weights(x)),
    )
    return Snapshot(state, scaling, shard, seed)


def column_spread(x: np.ndarray) -> np.ndarray:
    """Each column's size beside the others, in centred rows."""
    directions = unit_rows(x)
    mean_squares = np.einsum("ij,ij->j", directions, directions) / len(x)
    return np.sqrt(mean_squares * x.shape[1] + 0.1)
