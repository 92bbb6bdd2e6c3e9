import torch
from torch import nn

from rgc_lightning import HeadReport, init_head
from tests.toys import Stepping, blobs, loader, start

FIGURES = {"status": "solved", "rows": 1200, "ridge": 0.1234, "scale": 2.0, "seconds": 1.26}


def test_a_classifiers_line():
    absent = tuple(range(11))
    report = HeadReport(**FIGURES, heads=("fc",), task="classification", classes=20, absent_classes=absent)
    assert str(report) == (
        "RGC solved `fc` for classification: 1,200 rows, 20 classes, ridge 0.123, scale 2, held-out score unknown, "
        "1.3 s. Classes absent from the pass: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, ...."
    )


def test_the_line_of_a_regression_beside_a_classifier():
    scores = {"r2": 0.5, "kind/accuracy": 0.25}
    assert str(HeadReport(**FIGURES, heads=("age", "kind"), task="regression", classes=1, scores=scores)) == (
        "RGC solved `age`, `kind` for regression: 1,200 rows, 1 output, ridge 0.123, scale 2, held-out R² 0.500, "
        "accuracy 25.0% (`kind`), 1.3 s."
    )


def test_a_model_that_is_its_own_head():
    assert str(HeadReport(status="kept", heads=("",), notes=("Why.",))) == "RGC kept the head. Why."


def test_nothing_is_printed_unless_verbose(capsys):
    assert init_head(nn.Linear(8, 4), loader(), verbose=False).seconds >= 0
    assert capsys.readouterr() == ("", "")


def test_the_scale_is_the_factor_on_the_closed_form_under_a_temperature():
    def step(module, inputs, labels):
        return nn.functional.cross_entropy(10 * module.fc(inputs), labels)

    plain, soft = (Stepping(step, fc=nn.Linear(8, 4)) for _ in range(2))
    start(plain, *blobs(distance=0.5), calibration="none")
    scale = start(soft, *blobs(distance=0.5)).scale
    torch.testing.assert_close(soft.fc.weight, scale * (plain.fc.weight - plain.fc.weight.mean(0)))


def test_the_held_out_accuracy_counts_the_priors():
    inputs, labels = torch.randn(1000, 8), (torch.arange(1000) % 10 == 0).long()
    assert init_head(nn.Linear(8, 2), [(inputs + 0.3 * labels[:, None], labels)]).held_out_accuracy > 0.88
