"""A Gaussian process with a Matérn 5/2 kernel, a length for each axis, and fitted noise.

The equations are those of Rasmussen and Williams (2006), chapters 2 and 5.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg, optimize

Features = Float[np.ndarray, "points features"]
Values = Float[np.ndarray, " points"]


class Kernel(NamedTuple):
    """How alike the values at two points are, for values with a variance of about one."""

    lengths: Float[np.ndarray, " features"]
    signal: float
    noise: float

    def __call__(self, a: Features, b: Features) -> Float[np.ndarray, "a b"]:
        r = _distances(a / self.lengths, b / self.lengths)
        return self.signal * (1 + r + r * r / 3) * np.exp(-r)

    @classmethod
    def fit(cls, x: Features, y: Values, axes: Int[np.ndarray, " features"]) -> "Kernel":
        """The most probable one, under log-normal priors. An axis has one length."""
        count = axes.max() + 1
        centre = np.log([*[1.0] * count, 1.0, 0.02])
        spread = np.array([*[1.0] * count, 1.0, 1.5])

        def kernel(logs: np.ndarray) -> "Kernel":
            return cls(np.exp(logs[axes]), *np.exp(logs[-2:]))

        def cost(steps: np.ndarray) -> tuple[float, np.ndarray]:
            value, slopes = kernel(centre + spread * steps).surprise(x, y)
            slopes = np.r_[np.bincount(axes, slopes[:-2]), slopes[-2:]]
            return value + steps @ steps / 2, spread * slopes + steps

        found = optimize.minimize(
            cost,
            np.zeros(count + 2),
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(-4, 4),
            options={"maxiter": 30, "ftol": 1e-4},
        )
        return kernel(centre + spread * found.x)

    def surprise(self, x: Features, y: Values) -> tuple[float, np.ndarray]:
        """Minus the log likelihood but for a constant, and its slopes in the logs of the fields."""
        x = x / self.lengths
        r = _distances(x, x)
        decay = self.signal * np.exp(-r)
        shared = (1 + r + r * r / 3) * decay
        root = linalg.cholesky(shared + self.noise * np.eye(len(x)), lower=True, check_finite=False)
        inverse = linalg.cho_solve((root, True), np.eye(len(x)), check_finite=False)
        weights = inverse @ y
        excess = (inverse - np.outer(weights, weights)) / 2
        pull = excess * decay * (1 + r) * (5 / 3)
        of_lengths = 2 * (pull.sum(axis=1) @ x**2 - np.sum(x * (pull @ x), axis=0))
        slopes = np.r_[of_lengths, np.sum(excess * shared), self.noise * np.trace(excess)]
        return y @ weights / 2 + np.log(root.diagonal()).sum(), slopes


class GaussianProcess:
    """What a kernel makes of the values `y` at the points `x`."""

    def __init__(self, kernel: Kernel, x: Features, y: Values) -> None:
        self.kernel, self._x = kernel, x
        root = linalg.cholesky(kernel(x, x) + kernel.noise * np.eye(len(x)), lower=True)
        self._whitener = linalg.solve_triangular(root, np.eye(len(x)), lower=True)
        self._white = self._whitener @ y

    def predict(self, x: Features) -> tuple[Values, Values]:
        """The mean and the standard deviation at each point, without the noise."""
        white = self.kernel(x, self._x) @ self._whitener.T
        variance = self.kernel.signal - np.einsum("ij,ij->i", white, white)
        return white @ self._white, np.sqrt(np.maximum(variance, 1e-12))

    def believe(self, point: Float[np.ndarray, " features"]) -> None:
        """Takes its own mean at `point` as observed. That changes no mean, and lowers the doubt."""
        white = self._whitener @ self.kernel(self._x, point[None])[:, 0]
        rest = np.sqrt(self.kernel.signal + self.kernel.noise - white @ white)
        row = np.r_[-white @ self._whitener, 1] / rest
        self._whitener = np.vstack([np.pad(self._whitener, ((0, 0), (0, 1))), row])
        self._x, self._white = np.vstack([self._x, point]), np.r_[self._white, 0]


def _distances(a: Features, b: Features) -> Float[np.ndarray, "a b"]:
    """Times √5, as the kernel takes them."""
    squares = np.sum(a * a, axis=1)[:, None] + np.sum(b * b, axis=1) - 2 * a @ b.T
    return np.sqrt(5 * np.maximum(squares, 0))
