"""A Gaussian process: a Matérn 5/2 kernel with a length for each axis, a bowl, and noise.

The bowl is a sum of one parabola for each feature. It carries what an axis does on the whole to
places that no trial is near. The equations are those of Rasmussen and Williams (2006).
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize
from scipy.linalg import lapack

Features = Float[np.ndarray, "points features"]  # Each runs from about -0.5 to 0.5.
Values = Float[np.ndarray, " points"]
Square = Float[np.ndarray, "points points"]

# The log-normal priors: a median, and the standard deviation of the log.
_LENGTH, _SIGNAL, _BOWL, _NOISE = (1.3, 0.9), (1.5, 1.0), (0.3, 1.5), (0.002, 1.7)
_FURTHEST = 4  # In those deviations. It also keeps the noise above what rounding could undo.


class Kernel(NamedTuple):
    """How alike the values at two points are. All but `lengths` are variances."""

    lengths: Float[np.ndarray, " features"]
    signal: float
    bowl: float
    noise: float

    def __call__(self, a: Features, b: Features) -> Float[np.ndarray, "a b"]:
        r = _distances(a / self.lengths, b / self.lengths)
        matern = (1 + r + r * r / 3) * np.exp(-r)
        return self.signal * matern + self.bowl * _parabolas(a) @ _parabolas(b).T

    def variance(self, x: Features) -> Values:
        return self.signal + self.bowl * np.sum(_parabolas(x) ** 2, axis=1)

    def surprise(self, x: Features, y: Values) -> tuple[float, Float[np.ndarray, " fields"]]:
        """Minus the log likelihood but for a constant, and its slopes in the logs of the fields."""
        scaled, parabolas = x / self.lengths, _parabolas(x)
        r = _distances(scaled, scaled)
        decay = self.signal * np.exp(-r)
        parts = [
            (1 + r + r * r / 3) * decay,
            self.bowl * parabolas @ parabolas.T,
            self.noise * np.eye(len(x)),
        ]
        whitener = _whitener(parts[0] + parts[1] + parts[2])
        inverse = whitener.T @ whitener
        weights = inverse @ y
        excess = (inverse - np.outer(weights, weights)) / 2
        pull = excess * decay * (1 + r) * (10 / 3)
        of_lengths = pull.sum(axis=1) @ scaled**2 - np.sum(scaled * (pull @ scaled), axis=0)
        slopes = np.concatenate([of_lengths, [np.vdot(excess, part) for part in parts]])
        return y @ weights / 2 - np.log(whitener.diagonal()).sum(), slopes


def fit_kernel(x: Features, y: Values, axes: Int[np.ndarray, " features"]) -> Kernel:
    """The most probable kernel for values of variance one. An axis's features share a length."""
    count = axes.max() + 1
    medians, deviations = np.transpose([*[_LENGTH] * count, _SIGNAL, _BOWL, _NOISE])
    owners = np.concatenate([axes, count + np.arange(3)])

    def kernel(steps: np.ndarray) -> Kernel:
        fields = medians * np.exp(deviations * steps)
        return Kernel(fields[axes], *fields[count:])

    def cost(steps: np.ndarray) -> tuple[float, np.ndarray]:
        surprise, slopes = kernel(steps).surprise(x, y)
        return surprise + steps @ steps / 2, deviations * np.bincount(owners, slopes) + steps

    found = optimize.minimize(
        cost,
        np.zeros(len(medians)),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(-_FURTHEST, _FURTHEST),
        options={"maxiter": 30, "ftol": 1e-3},
    )
    return kernel(found.x)


class GaussianProcess:
    """What a kernel makes of the values `y` at the points `x`. Far from those it expects zero."""

    def __init__(self, kernel: Kernel, x: Features, y: Values) -> None:
        self.kernel, self._x = kernel, x
        self._whitener = _whitener(kernel(x, x) + kernel.noise * np.eye(len(x)))
        self._weights = self._whitener.T @ (self._whitener @ y)

    def mean(self, x: Features) -> Values:
        return self.kernel(x, self._x) @ self._weights

    def belief(self, x: Features) -> "Belief":
        near = self.kernel(x, self._x)
        known = near @ self._whitener.T
        variance = self.kernel.variance(x) - np.einsum("ij,ij->i", known, known)
        return Belief(self.kernel, x, near @ self._weights, variance, known)

    def left_out_errors(self) -> Values:
        """By how much each of its own values would be missed, were it predicted from the rest."""
        return self._weights / np.sum(self._whitener**2, axis=0)


class Belief(NamedTuple):
    """A process's joint distribution of the values at some points, without the noise."""

    kernel: Kernel
    x: Features
    mean: Values
    variance: Values
    known: Float[np.ndarray, "points trials"]  # A root of the covariance that the trials explain.

    def covariance(self, point: int) -> Values:
        """Of each of the points with that one."""
        return self.kernel(self.x[point, None], self.x)[0] - self.known @ self.known[point]


def _distances(a: Features, b: Features) -> Float[np.ndarray, "a b"]:
    """Times √5, as the kernel takes them."""
    squares = np.sum(a * a, axis=1)[:, None] + np.sum(b * b, axis=1) - 2 * a @ b.T
    return np.sqrt(5 * np.maximum(squares, 0))


def _parabolas(x: Features) -> Float[np.ndarray, "points terms"]:
    return np.hstack([2 * x, 4 * (x * x - 0.1)]) / np.sqrt(x.shape[1])


def _whitener(covariance: Square) -> Square:
    """The inverse of its Cholesky factor."""
    return lapack.dtrtri(np.linalg.cholesky(covariance), lower=True)[0]
