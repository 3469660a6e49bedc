"""The Cholesky factor L of a matrix λI + Σ w x xᵀ, packed row by row in a flat array.

The factor of the leading n dimensions is a prefix of the array. Every function works on
`len(x)` dimensions, so a vector can gain columns while its model learns.
"""

import math

import numpy as np

from localecb.core.jit import Floats, dot, inline_jit, shared_jit


def get_packed_length(size: int) -> int:
    """Return the length of the factor of a matrix of shape (size, size)."""
    return size * (size + 1) // 2


@inline_jit
def reset_factor(factor: Floats, size: int, first_penalty: float, penalty: float) -> None:
    """Write the factor of the diagonal matrix (first_penalty, penalty, penalty, ...)."""
    for i in range(len(factor)):
        factor[i] = 0.0
    for i in range(size):
        factor[i * (i + 3) // 2] = math.sqrt(penalty if i else first_penalty)


@shared_jit
def solve_lower(factor: Floats, x: Floats, y: Floats) -> tuple[float, float]:
    """Write L⁻¹x into `y`. Return its squared norm, which is xᵀA⁻¹x, and the determinant of L."""
    squared_norm, determinant, start = 0.0, 1.0, 0
    for i in range(len(x)):
        diagonal = factor[start + i]
        y[i] = (x[i] - dot(y[:i], factor[start:])) / diagonal
        squared_norm += y[i] * y[i]
        determinant *= diagonal
        start += i + 1
    return squared_norm, determinant


@inline_jit
def solve_upper(factor: Floats, y: Floats) -> None:
    """Replace `y` with L⁻ᵀy."""
    for i in range(len(y) - 1, -1, -1):
        row = factor[i * (i + 1) // 2 :]
        y[i] /= row[i]
        for j in range(i):
            y[j] -= row[j] * y[i]


@shared_jit
def add_outer_product(factor: Floats, x: Floats, weight: float) -> None:
    """Add `weight` x xᵀ to the matrix, by Givens rotations."""
    rotations, start = np.empty((len(x), 2)), 0
    for i in range(len(x)):
        remainder = math.sqrt(weight) * x[i]
        for j in range(i):
            cos, sin, element = rotations[j, 0], rotations[j, 1], factor[start + j]
            factor[start + j] = cos * element + sin * remainder
            remainder = cos * remainder - sin * element
        diagonal = np.float64(factor[start + i])
        radius = math.sqrt(diagonal * diagonal + remainder * remainder)
        rotations[i, 0], rotations[i, 1] = diagonal / radius, remainder / radius
        factor[start + i] = radius
        start += i + 1


@shared_jit
def decay_factor(
    factor: Floats, size: int, decay: float, first_penalty: float, penalty: float
) -> None:
    """Scale Σ w x xᵀ by `decay` in the leading `size` dimensions, and keep the penalties."""
    for i in range(size * (size + 1) // 2):
        factor[i] *= math.sqrt(decay)
    unit_vector = np.zeros(size, np.float32)
    for i in range(size):
        unit_vector[i] = 1.0
        add_outer_product(factor, unit_vector, (1.0 - decay) * (penalty if i else first_penalty))
        unit_vector[i] = 0.0
