"""Fit the scaling law of Hoffmann et al. (2022): L = E + A / N^alpha + B / D^beta, for N parameters and D tokens."""

import itertools
from typing import NamedTuple

import numpy as np

LEAST_SPAN = 2.0  # sizes that lie closer are an ablation at one scale
EXPONENTS = (0.005, 2.0)


class ScalingLaw(NamedTuple):
    E: float
    A: float
    alpha: float
    B: float = 0.0
    beta: float = 0.0
    error: float = 0.0
    """The root mean square of the relative residuals."""

    def loss(self, parameters: np.ndarray, tokens: np.ndarray | float) -> np.ndarray:
        return self.E + self.A / parameters**self.alpha + self.B / np.power(tokens, self.beta)

    def __str__(self) -> str:
        floor = f"{self.E:.4g} + " if self.E else ""
        data = f" + {self.B:.4g} / D^{self.beta:.3f}" if self.B else ""
        return f"L = {floor}{self.A:.4g} / N^{self.alpha:.3f}{data}"


def fit_scaling_law(parameters: np.ndarray, tokens: np.ndarray, losses: np.ndarray) -> ScalingLaw | None:
    """Least squares of the relative error. None if the points are too few, or follow no such law.

    Every fit has more points than coefficients: E takes four sizes, and the term in D six points. That term also needs
    D to vary apart from N, since at a fixed number of tokens per parameter the two cannot be told apart.
    """
    if not _varies(parameters) or losses.min() <= 0:
        return None
    has_data_term = len(losses) >= 6 and _varies(tokens) and abs(np.corrcoef(np.log([parameters, tokens]))[0, 1]) < 0.98
    if not has_data_term and len(set(parameters)) < len(parameters):  # then each size counts with its lowest loss
        best = [min(np.flatnonzero(parameters == size), key=lambda index: losses[index]) for size in set(parameters)]
        parameters, losses = parameters[best], losses[best]
    sizes = np.array([parameters, tokens] if has_data_term else [parameters], dtype=float)
    for has_floor in (True, False) if len(losses) > 3 else (False,):
        exponents, coefficients, error = _search(sizes, losses, has_floor)
        if coefficients.min() > 0 and EXPONENTS[0] < exponents.min() and exponents.max() < EXPONENTS[1]:
            terms = [float(each) for pair in zip(coefficients, exponents, strict=False) for each in pair]
            return ScalingLaw(float(coefficients[-1]) if has_floor else 0.0, *terms)._replace(error=error)
    return None


def _varies(sizes: np.ndarray) -> bool:
    return len(set(sizes)) >= 3 and sizes.min() > 0 and sizes.max() >= LEAST_SPAN * sizes.min()


def _search(sizes: np.ndarray, losses: np.ndarray, has_floor: bool) -> tuple[np.ndarray, np.ndarray, float]:
    """Given the exponents the law is linear in A, B and E, so only the exponents are searched, on ever finer grids.

    `sizes` is [terms, points]. Returns the exponents, the coefficients with E last, and the error.
    """
    smallest = sizes.min(axis=1)
    low, high = (np.full(len(sizes), bound) for bound in EXPONENTS)
    for _ in range(10):
        grid = np.array(list(itertools.product(*np.linspace(low, high, 25).T)))  # [candidates, terms]
        columns = (sizes.T / smallest) ** -grid[:, None, :]  # [candidates, points, terms], scaled to at most 1
        columns = np.pad(columns, ((0, 0), (0, 0), (0, int(has_floor))), constant_values=1) / losses[:, None]
        coefficients = np.linalg.pinv(columns).sum(axis=2)  # the target of each row is 1
        errors = np.sqrt(np.mean((np.einsum("cpt,ct->cp", columns, coefficients) - 1) ** 2, axis=1))
        best, reach = errors.argmin(), (high - low) / 6
        low, high = np.clip([grid[best] - reach, grid[best] + reach], *EXPONENTS)
    coefficients[best, : len(sizes)] *= smallest ** grid[best]
    return grid[best], coefficients[best], float(errors[best])
