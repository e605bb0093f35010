"""fb.denoise and fb.estimate_sigma"""

from collections.abc import Callable
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from fewbits.images.layout import MOST_COLOURS, ChannelAxis, checked_image, rounded
from fewbits.images.noise.estimation import estimate_noise, white_noise
from fewbits.images.schedules import SCHEDULES
from fewbits.images.tiles import denoise_planes
from fewbits.runtime.errors import check_amount, check_choice, check_count
from fewbits.runtime.progress import console, progress


def _distinct(planes: np.ndarray) -> np.ndarray:
    """A grey picture that was saved in colour is one channel."""
    return planes[:1] if all(np.array_equal(planes[0], plane) for plane in planes[1:]) else planes


def estimate_sigma(image: ArrayLike, channel_axis: ChannelAxis = "auto") -> float:
    """The standard deviation of the noise in a signal, image or volume, in its own units."""
    array, layout = checked_image(image, channel_axis)
    return estimate_noise(_distinct(layout.planes(array))).sigma


def _by_ksvd(
    planes: np.ndarray,
    out: np.ndarray,
    sigmas: np.ndarray,
    update: Callable[[float], None],
    random_state: int | None,
    size: int | None = None,
    stride: int | None = None,
    n_components: int = 256,
    max_iter: int = 10,
) -> None:
    """A slice at a time. Channels are coded together if they are few, and about as noisy."""
    from fewbits.images.ksvd import default_patch, denoise_picture  # loads scikit-learn

    together = len(planes) <= MOST_COLOURS and sigmas.max() <= 2 * sigmas.min()
    channels = [np.arange(len(planes))] if together else np.flatnonzero(sigmas)[:, None]
    parts, generator = list(product(channels, range(planes.shape[1]))), np.random.default_rng(random_state)
    is_signal = planes.shape[2] == 1
    axes = (2, 1, 0) if is_signal else (1, 2, 0)
    for number, (chosen, depth) in enumerate(parts):
        picture = np.ascontiguousarray(planes[chosen, depth].transpose(axes))
        patch, sigma = default_patch(picture, size, 1 if is_signal else 2), float(sigmas[chosen].mean())

        def report(share: float, done: int = number) -> None:
            update((done + share) / len(parts))

        clean = denoise_picture(picture, sigma, patch, stride, n_components, max_iter, generator, report)
        out[chosen, depth] = rounded(clean, out.dtype).transpose(np.argsort(axes))


def denoise(
    image: ArrayLike,
    sigma: float | None = None,
    *,
    method: str = "groups",
    effort: str = "normal",
    channel_axis: ChannelAxis = "auto",
    size: int | None = None,
    stride: int | None = None,
    n_components: int | None = None,
    max_iter: int | None = None,
    random_state: int | None = 0,
    verbose: bool = False,
) -> np.ndarray:
    """Remove noise from a signal, an image or a volume, with any number of channels. Shape, type and alpha are kept.

    Parameters
    ----------
    sigma
        The standard deviation of white noise, in the image's own units. By default the noise is estimated, by
        frequency, brightness and channel.
    method
        "groups" combines similar patches. "ksvd" codes each patch in a learned dictionary; giving one of its options
        chooses it too.
    effort
        For groups: "normal", or "high" for a slightly better result in four to seven times as long.
    channel_axis
        The axis of channels, or None if there is none. "auto" takes a last axis of at most 4, after two or more others,
        with the last of 2 or 4 channels as alpha. For a file, "auto" takes what the file says.
    size
        For K-SVD: the side of a patch. By default 8, or 6 in colour, or a length of 64 for a signal.
    stride
        For K-SVD: pixels between patches. By default 1, and more from four megapixels up.
    n_components
        For K-SVD: the number of atoms, by default 256.
    max_iter
        For K-SVD: its iterations, by default 10. With 0 the atoms stay cosines.
    random_state
        K-SVD's seed. Groups need none.
    """
    check_amount("sigma", sigma, zero=True, optional=True)
    check_choice("method", method, ("groups", "ksvd"))
    check_choice("effort", effort, SCHEDULES)
    options = {"size": size, "stride": stride, "n_components": n_components, "max_iter": max_iter}
    ksvd_options = {name: value for name, value in options.items() if value is not None}
    for name, value in ksvd_options.items():
        check_count(name, value, least=0 if name == "max_iter" else 1)
    array, layout = checked_image(image, channel_axis)

    planes = _distinct(layout.planes(array))
    noise = estimate_noise(planes) if sigma is None else white_noise(planes, sigma)
    if verbose and sigma is None:
        console.print(noise.describe())
    result = array.copy()
    if not noise.sigma or array.size == len(planes):
        return result
    out = layout.planes(result)
    with progress("Denoising", verbose) as update:
        if method == "ksvd" or ksvd_options:
            _by_ksvd(planes, out, noise.sigmas, update, random_state, **ksvd_options)
        else:
            denoise_planes(planes, out[: len(planes)], noise, effort, update)
    if len(planes) < len(out):
        out[1:] = out[0]
    return result
