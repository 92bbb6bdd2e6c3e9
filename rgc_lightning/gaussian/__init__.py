"""The maths: one summary of the features, the closed forms, one ridge search and one calibration."""

from rgc_lightning.gaussian.diagnostics import class_covariance_distances, correlation_matrix_distance
from rgc_lightning.gaussian.discriminant import LinearHead
from rgc_lightning.gaussian.statistics import ClassStatistics
from rgc_lightning.gaussian.summary import FeatureSummary, Rows

__all__ = [
    "ClassStatistics",
    "FeatureSummary",
    "LinearHead",
    "Rows",
    "class_covariance_distances",
    "correlation_matrix_distance",
]
