"""A stand-in for training: a Gaussian process of a search's trials, and what it hopes of others."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from liquidjax.search.cube import Cube, Positions
from liquidjax.search.gaussian_process import Features, GaussianProcess, Values, fit_kernel

_MOST_FITTED, _MOST_KEPT = 240, 600  # The work grows with the cube of the trials.
# Trials gather where scores are good, so elsewhere they are expected to be worse than their mean.
_PESSIMISM = 0.6
_FUTURES = 16
_BOLDNESS = 1.4  # A process fitted to few trials is too sure of itself, so its doubt is scaled up.
_DIGITS = 4  # So that the last bits of a matrix product do not choose between equals.


class Surrogate:
    """A Gaussian process of the `values` that were found at some positions.

    Attributes:
        means: What it makes of each of those, without its luck.
    """

    def __init__(self, cube: Cube, positions: Positions, values: Values) -> None:
        x, y = cube.features(positions), values - _PESSIMISM
        fitted, kept = (_telling(y, most) for most in (_MOST_FITTED, _MOST_KEPT))
        kernel = fit_kernel(x[fitted], y[fitted], cube.axes)
        self._cube, self._kept = cube, y[kept]
        self._process = GaussianProcess(kernel, x[kept], y[kept])
        self.means = self.mean(positions).round(_DIGITS)

    def mean(self, positions: Positions) -> Values:
        return self._process.mean(self._cube.features(positions)) + _PESSIMISM

    def explained(self) -> float:
        """The share of the values' variance that it predicts, each from the others."""
        return 1 - np.mean(self._process.left_out_errors() ** 2) / self._kept.var()

    def promise(self, x: Features) -> Values:
        """The log of each point's expected improvement on the best trial."""
        belief = self._process.belief(x)
        return _log_improvement(self._best - belief.mean[None], belief.variance)

    def batch(self, x: Features, count: int, rng: np.random.Generator) -> "Batch":
        return Batch(self._process, x, self._best, count, rng)

    @property
    def _best(self) -> float:
        return self.means.min() - _PESSIMISM


class Batch:
    """Up to `count` of the points `x`, each chosen for what it adds to those before it.

    The scores of those are not known yet, so it imagines several futures, and a point's promise is
    its mean expected improvement over them. That keeps a generation from crowding on one spot.
    """

    def __init__(
        self,
        process: GaussianProcess,
        x: Features,
        best: float,
        count: int,
        rng: np.random.Generator,
    ) -> None:
        self._belief, self._rng = process.belief(x), rng
        self._means = np.tile(self._belief.mean, (_FUTURES, 1))
        self._bests = np.full((_FUTURES, 1), best)
        self._variance = self._belief.variance
        self._lessons = np.zeros((count, len(x)))
        self._count, self._is_open = 0, np.ones(len(x), bool)

    def candidates(self) -> Iterator[int]:
        """The most promising first. None is given twice, in this call or another."""
        promise = _log_improvement(self._bests - self._means, self._variance)
        order = np.argsort(-promise, kind="stable")
        for point in order[self._is_open[order]]:
            self._is_open[point] = False
            yield point

    def add(self, point: int) -> None:
        earlier = self._lessons[: self._count]
        covariance = self._belief.covariance(point) - earlier[:, point] @ earlier
        lesson = covariance / np.sqrt(max(self._variance[point], 0) + self._belief.kernel.noise)
        luck = special.ndtri((self._rng.permutation(_FUTURES) + 0.5) / _FUTURES)
        self._means += np.outer(luck, lesson)
        self._bests = np.minimum(self._bests, self._means[:, point, None])
        self._variance = self._variance - lesson**2
        self._lessons[self._count] = lesson
        self._count += 1


def _log_improvement(gains: Float[np.ndarray, "futures points"], variance: Values) -> Values:
    doubt = _BOLDNESS * np.sqrt(np.maximum(variance, 1e-10))
    z = gains / doubt
    expected = doubt * (z * special.ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
    return np.log(np.maximum(expected.mean(axis=0), 1e-300)).round(_DIGITS)


def _telling(y: Values, most: int) -> Int[np.ndarray, " kept"]:
    """Of too many trials: the best, the latest, and an even sample of the rest."""
    numbers = np.arange(len(y))
    if len(y) <= most:
        return numbers
    chosen = np.union1d(np.argsort(y, kind="stable")[: most // 3], numbers[-(most // 3) :])
    rest = np.setdiff1d(numbers, chosen)
    return np.union1d(chosen, rest[np.linspace(0, len(rest) - 1, most - len(chosen)).astype(int)])
