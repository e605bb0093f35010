"""A model of an image's noise: its level by channel, by brightness and by frequency."""

from dataclasses import dataclass

import numpy as np

from fewbits.images.noise.bands import BAND_SIZES

FAINT = 0.004  # of the image's range: one level in 255


@dataclass
class BrightnessLaw:
    """The noise's variance against brightness, as a multiple of its typical one: a line, level beyond its ends."""

    brightness: tuple[float, float] = (0.0, 1.0)
    variance: tuple[float, float] = (1.0, 1.0)

    @property
    def constant(self) -> bool:
        return self.variance[0] == self.variance[1]

    def __call__(self, brightness: np.ndarray) -> np.ndarray:
        return np.interp(brightness, self.brightness, self.variance)


@dataclass
class Noise:
    """Channels are divided by `scales` and turned by `basis` into components, whose noises are taken as independent."""

    scales: np.ndarray  # (channels,) in the image's units; 0 for a channel with no noise, which is in no component
    basis: np.ndarray  # (channels, components), with orthonormal columns, the one with most detail first
    spectra: np.ndarray  # (components, bands): the standard deviation of a cosine in each band
    laws: list[BrightnessLaw]  # one for each channel
    detail: np.ndarray  # (components,): the variance within patches, noise and all
    contrast: np.ndarray  # (components,): the standard deviation over the whole image
    span: np.ndarray  # (channels,): the range of values, but for outliers

    @property
    def variances(self) -> np.ndarray:
        """Of one pixel of each component."""
        return self.spectra**2 @ BAND_SIZES / BAND_SIZES.sum()

    @property
    def sigmas(self) -> np.ndarray:
        """The standard deviation of one pixel of each channel, in the image's units."""
        return self.scales * np.sqrt(self.basis**2 @ self.variances)

    @property
    def sigma(self) -> float:
        return float(np.hypot.reduce(self.sigmas) / np.sqrt(len(self.scales)))

    def _correlation(self) -> float:
        """The mean correlation between two channels' noise."""
        basis = self.basis[self.scales > 0]
        covariance = basis * self.variances @ basis.T
        deviations = np.sqrt(np.diag(covariance))
        pairs = (covariance / np.outer(deviations, deviations))[np.triu_indices(len(basis), 1)]
        return float(pairs.mean()) if len(pairs) else 0.0

    def describe(self) -> str:
        """One line for the user."""
        sigmas = self.sigmas
        if (sigmas <= FAINT * self.span).all():
            return f"Almost no noise (sigma {self.sigma:.2g}), so little will change. If you see noise, give sigma."
        facts = [f"sigma {self.sigma:.3g}"]
        if sigmas.max() > 1.25 * sigmas.min():
            listed = ", ".join(f"{sigma:.3g}" for sigma in sigmas)
            facts.append(f"{listed} by channel" if len(sigmas) <= 6 else f"up to {sigmas.max():.3g} in one channel")
        coarse, fine = self.spectra[np.argmax(self.variances), [0, -1]]
        facts.append("white" if coarse == fine else f"{fine / coarse:.0%} as strong in fine detail as in coarse")
        dark, bright = np.mean([np.sqrt(law.variance) for law in self.laws], axis=0) * self.sigma
        if not all(law.constant for law in self.laws):
            facts.append(f"from {dark:.3g} in the shadows to {bright:.3g} in the highlights")
        if abs(correlation := self._correlation()) > 0.2:
            facts.append(f"correlation {correlation:.2f} between channels")
        return f"Estimated noise: {'; '.join(facts)}."
