"""Linear readouts of an ensemble's features: classification, regression, few-shot and shift."""

from qd4v_tools.readout.bound import error_bound
from qd4v_tools.readout.estimators import StackedClassifier, StackedRegressor

__all__ = ["StackedClassifier", "StackedRegressor", "error_bound"]
