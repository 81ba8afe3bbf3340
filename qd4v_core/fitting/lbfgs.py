"""L-BFGS for a convex function in coordinates where its Hessian is near the identity.

torch's and SciPy's shorten the first step by the gradient's norm, which throws that knowledge away,
and stop at the first small gain, which a short step can fake.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

_HISTORY = 20
_PATIENCE = 3


def minimise(
    evaluate: Callable[[Tensor], tuple[float, Tensor]],
    x: Tensor,
    iterations: int,
    tolerance: float,
    first_step: float = 1.0,
) -> Tensor:
    """`evaluate` gives the value and gradient. Stops when steps gain under `tolerance` each."""
    value, gradient = evaluate(x)
    values = [value]
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY)
    for _ in range(iterations):
        step = _direction(gradient, history) if history else -first_step * gradient
        for _ in range(20):
            value, new_gradient = evaluate(x + step)
            slope = (gradient * step).sum().item()
            if value <= values[-1] + 1e-4 * slope:
                break
            excess = value - values[-1] - slope
            step = step * (min(max(-slope / (2 * excess), 0.1), 0.5) if excess > 0 else 0.1)
        else:
            break  # rounding error hides any further gain
        change = new_gradient - gradient
        if (curvature := (step * change).sum()) > 1e-20:
            history.append((step, change, curvature))
        x, gradient = x + step, new_gradient
        values.append(value)
        if len(values) > _PATIENCE and values[-1 - _PATIENCE] - value < _PATIENCE * tolerance:
            break
    return x


def _direction(gradient: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    direction = -gradient
    alphas = []
    for step, change, curvature in reversed(history):
        alphas.append((step * direction).sum() / curvature)
        direction = direction - alphas[-1] * change
    _, change, curvature = history[-1]
    direction = direction * curvature / torch.sum(change * change)
    for (step, change, curvature), alpha in zip(history, reversed(alphas), strict=True):
        direction = direction + (alpha - (change * direction).sum() / curvature) * step
    return direction
