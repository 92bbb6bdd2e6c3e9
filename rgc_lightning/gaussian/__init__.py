"""The regularised Gaussian classifier: tensors in, tensors out."""

from rgc_lightning.gaussian.diagnostics import class_covariance_distances, correlation_matrix_distance
from rgc_lightning.gaussian.fit import FitOptions, Solution, fit_head
from rgc_lightning.gaussian.solve import LinearHead, match_reference, solve
from rgc_lightning.gaussian.statistics import ClassStatistics
from rgc_lightning.gaussian.summary import FeatureSummary

__all__ = [
    "ClassStatistics",
    "FeatureSummary",
    "FitOptions",
    "LinearHead",
    "Solution",
    "class_covariance_distances",
    "correlation_matrix_distance",
    "fit_head",
    "match_reference",
    "solve",
]
