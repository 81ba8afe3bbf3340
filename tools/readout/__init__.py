"""Linear readouts of an ensemble's features: classification, regression, few-shot and shift."""

from qd4v_tools.readout.estimators import StackedClassifier, StackedRegressor
from qd4v_tools.readout.solvers.bound import error_bound

__all__ = ["StackedClassifier", "StackedRegressor", "error_bound"]
