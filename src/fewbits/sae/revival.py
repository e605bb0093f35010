"""Dead features are pointed at what badly predicted rows lack."""

from math import ceil
from typing import NamedTuple

import numpy as np

from fewbits.sae.backends.protocol import Primitives, squared_lengths
from fewbits.sae.state import Shard, State
from fewbits.training.streams import Array

# Silence, in usual waits between two firings, after which a feature is dead; at two shares of the run.
# Early revival puts every feature to work, and later patience lets rare ones form.
DEAD_AFTER = (0.4, 0.5), (80, 300)
LAST_REVIVAL = 0.9  # share of the run; a feature revived later has no time to learn
ROWS_PER_REVIVAL = 4
N_TYPICAL = 255


class Draws(NamedTuple):
    """Random numbers from the host, so that every device and every shard makes the same choices."""

    row_keys: Array  # exponential, one for each row
    first: Array  # (1,): the dead features from this one on are taken first
    typical: Array  # this shard's part of a sample of features, whose medians the revived ones take


def dead_after(usual_wait: float, rows_seen: int, done: float | None) -> float:
    """In rows. `usual_wait` is the number of rows between two firings of an average feature."""
    window = usual_wait * np.interp(done or 0, *DEAD_AFTER)
    if done:  # a short run cannot wait long
        window = np.clip(rows_seen / done / 8, 20 * usual_wait, window)
    return float(window)


def random_draws(seed: int, step: int, n_rows: int, shard: Shard) -> Draws:
    generator = np.random.default_rng([seed, step])
    row_keys = generator.exponential(size=n_rows).astype(np.float32)
    first = generator.integers(shard.total, size=1)
    typical = generator.integers(shard.total, size=N_TYPICAL)
    return Draws(row_keys, first, typical[(typical >= shard.start) & (typical < shard.stop)] - shard.start)


def _unit(rows: Array) -> Array:
    return rows / (squared_lengths(rows)[:, None] ** 0.5).clip(min=1e-30)


def revive(
    ops: Primitives, state: State, shard: Shard, causes: Array, error: Array, losses: Array, draws: Draws
) -> None:
    """A revived feature reads one row of `causes`, and writes what that row lacks.

    On a device shapes are fixed, so that the host never waits: features that are not to change are written back.
    """
    xp = ops.xp
    most = min(shard.total, ceil(len(losses) / ROWS_PER_REVIVAL))
    worst_rows = xp.argsort(draws.row_keys / (losses + 1e-30))[:most]  # sampled in proportion to the loss

    is_alive = state.silence <= state.dead_after
    numbers = xp.arange(shard.start, shard.stop, device=losses.device)
    keys = (numbers - draws.first) % shard.total + shard.total * is_alive
    features = xp.argsort(keys)[:most]
    all_keys = shard.all_gather(keys[features])
    places = xp.searchsorted(all_keys[xp.argsort(all_keys)], keys[features])  # in the queue of all shards
    rows = worst_rows[places.clip(max=most - 1)]
    wanted = ~is_alive[features] & (places < most) & (losses[rows] > 1e-6 * error.shape[1])
    needed = ops.covering(wanted)
    features, rows, wanted = features[needed], rows[needed], wanted[needed]

    def median(values: Array) -> Array:
        return ops.kth_largest(values, N_TYPICAL // 2 + 1)

    length = median(squared_lengths(state.encoder[draws.typical])) ** 0.5
    for array, fresh in (
        (state.decoder, _unit(-error[rows])),
        (state.encoder, _unit(ops.matmul(_unit(causes[rows]), state.precision)) * length),
        (state.encoder_bias, median(state.encoder_bias[draws.typical])),
        (state.threshold, median(state.threshold[draws.typical])),
        (state.encoder_moments, 0),
        (state.encoder_bias_moments, 0),
        (state.threshold_moments, 0),
        (state.decoder_moments, 0),
        (state.steps, 0),
        (state.silence, 0),
    ):
        array[features] = xp.where(wanted.reshape(-1, *[1] * (array.ndim - 1)), fresh, array[features])
