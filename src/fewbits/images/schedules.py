"""The passes of grouped denoising: sizes of patches, groups and windows. They were chosen by trial."""

from dataclasses import dataclass

Sides = tuple[int, int, int]


@dataclass(frozen=True)
class Pass:
    patch: Sides
    stride: Sides
    window: Sides  # the corners that are searched
    count: int  # patches in a group: a multiple of 16
    keep: float  # the share of the noise's deviation that is left for later passes
    match_noise: float  # the share of what is left that matching sees: without any, it repeats its own mistakes
    ridge: float  # both in units of the noise's energy
    shrink: float


@dataclass(frozen=True)
class Schedule:
    """For images. The first side and count are those of the pass that the noisy image guides."""

    sides: tuple[int, ...]
    counts: tuple[int, ...]
    stride: int
    window: int
    match_noise: float
    ridge: float = 1.0


# For faint, middling and strong noise.
SCHEDULES = {
    "normal": (
        Schedule((5, 5, 8, 6, 8, 7), (16, 48, 48, 48, 48, 48), 6, 32, 1.0, ridge=0.96),
        Schedule((7, 6, 11, 7, 9, 8), (16, 48, 48, 48, 48, 48), 7, 32, 0.8),
        Schedule((11, 8, 12, 8, 10, 9), (32, 48, 48, 48, 48, 48), 7, 32, 0.7),
    ),
    "high": (
        Schedule((5, 4, 8, 5, 7, 9, 5, 8, 6), (16, 32, 96, 48, 64, 96, 32, 64, 48), 5, 64, 1.3, ridge=0.92),
        Schedule((9, 5, 12, 6, 10, 7, 13, 5, 9, 11, 7), (16, 64, 128, 64, 96, 64, 128, 48, 96, 96, 64), 7, 64, 1.0),
        Schedule((13, 7, 14, 8, 12, 9, 15, 7, 10, 12, 8), (32, 128, 64, 96, 64, 128, 64, 96, 96, 64, 96), 7, 64, 0.7),
    ),
}
FAINT_NOISE, STRONG_NOISE = 3.0, 1.2  # the clean image's standard deviation over the noise's
FIRST_KEEP = 0.85
PILOT_RIDGE = 0.5


def _shapes(side: int, stride: int, window: int, shape: Sides, thick: bool) -> tuple[Sides, Sides, Sides]:
    """A square patch's size, stride and window, carried over to a signal or a volume."""
    if shape[0] == shape[1] == 1:
        return (1, 1, min(2 * side**2, shape[2] // 8 + 1)), (1, 1, 4 * stride), (1, 1, 96 * window)
    if shape[0] == 1:
        return (1, side, side), (1, stride, stride), (1, window, window)
    if not thick:
        return (1, side, side), (1, stride, stride), (5, 3 * window // 4, window)
    depth, side, stride = round(0.45 * side), round(0.55 * side), round(0.6 * stride)
    return (depth, side, side), (stride, stride, stride), (window // 4, window // 4 + 3, 16)


def plan(effort: str, shape: Sides, signal_to_noise: float, thick: bool) -> list[Pass]:
    """`thick` says that a volume's slices are alike enough for patches to span several."""
    faint, middling, strong = SCHEDULES[effort]
    schedule = faint if signal_to_noise > FAINT_NOISE else middling if signal_to_noise > STRONG_NOISE else strong
    n_later = len(schedule.sides) - 1
    shapes = _shapes(schedule.sides[0], schedule.stride - 2, schedule.window, shape, thick)
    passes = [Pass(*shapes, schedule.counts[0], 1.0, 1.0, PILOT_RIDGE, 1 + PILOT_RIDGE)]
    match_noise = schedule.match_noise * (0.4 if thick and shape[0] > 1 else 1)
    for number in range(1, n_later + 1):
        shapes = _shapes(schedule.sides[number], schedule.stride, schedule.window, shape, thick)
        keep = FIRST_KEEP * (1 - number / n_later)
        passes.append(Pass(*shapes, schedule.counts[number], keep, match_noise, schedule.ridge, 1.0))
    return passes
