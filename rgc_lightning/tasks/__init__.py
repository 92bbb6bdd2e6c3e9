"""The kinds of head. Each is a `Task` in one file, and has one line in `TASKS`."""

from rgc_lightning.tasks.classification import Classification
from rgc_lightning.tasks.dense import DenseClassification, DenseMultiLabel
from rgc_lightning.tasks.multi_label import MultiLabel
from rgc_lightning.tasks.regression import Regression
from rgc_lightning.tasks.task import StepTask

# A head gets the first one that matches its loss.
TASKS: tuple[type[StepTask], ...] = (Classification, MultiLabel, Regression, DenseClassification, DenseMultiLabel)
