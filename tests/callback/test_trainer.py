"""The callback's promises, under the Trainer's settings and beside its other callbacks."""

import copy
import csv

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from timm.utils import ModelEmaV3
from torch.utils import data

from rgc_lightning import RGCHeadInit
from rgc_lightning.capture.state import Change
from tests.toys import EXACT, Toy, accuracy, assert_exact_head, blobs, loader, network, snapshot, trainer

X, Y = blobs()


class Noisy(data.TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + 0.1 * torch.randn_like(inputs), label


class Tunable(Toy):
    lr, batch_size = 0.05, 16

    def train_dataloader(self):
        return loader(batch_size=self.batch_size)

    def configure_optimizers(self):
        return torch.optim.SGD((each for each in self.parameters() if each.requires_grad), lr=self.lr)


class AtFirstStep(L.Callback):
    """Keeps the weights as the first optimiser step finds them."""

    def on_train_start(self, trainer, pl_module):
        self.state = None

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.state = self.state or copy.deepcopy(pl_module.state_dict())

    def model(self, **settings):
        model = Toy(**settings)
        model.load_state_dict(self.state)
        return model


@pytest.mark.parametrize(
    ("loading", "settings"),
    [
        (lambda: {"shuffle": True}, {}),
        (lambda: {"shuffle": True, "drop_last": True}, {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}),
        (lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)}, {"precision": "bf16-true"}),
        (lambda: {"sampler": data.SubsetRandomSampler(range(90), torch.Generator().manual_seed(1))}, {}),
        (lambda: {"shuffle": True, "num_workers": 1, "persistent_workers": True}, {}),
    ],
)
def test_with_the_write_disabled_training_is_bit_identical(loading, settings, monkeypatch):
    class Module(Toy):
        def on_fit_start(self):
            torch.rand(3)

    monkeypatch.setattr(Change, "apply", lambda self: None)
    monkeypatch.setattr("rgc_lightning.heads.solve.verify", lambda *args: ({}, []))
    results, callback = [], RGCHeadInit()
    for extra in ([], [callback]):
        L.seed_everything(0)
        module = Module(norm=True)
        trainer(*extra, max_epochs=2, **settings).fit(module, data.DataLoader(Noisy(X, Y), 16, **loading()))
        results.append(snapshot(module))
    assert callback.report.status == "solved"
    assert results[0] == results[1]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("call", range(5))  # three batches, and two to verify on
def test_a_failure_at_any_point_leaves_the_model_as_it_was(error, call):
    module, calls = Toy(norm=True), iter(range(99))

    def fail(*args):
        if next(calls) == call:
            raise error

    module.body[-1].eval().register_forward_hook(fail)
    before = snapshot(module)
    with pytest.raises(SystemExit if error is KeyboardInterrupt else error):
        trainer(RGCHeadInit(), max_epochs=1).fit(module, loader(batch_size=40))
    assert snapshot(module) == before


def test_an_interrupt_between_two_writes_undoes_the_first():
    class Interrupting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            raise KeyboardInterrupt

    weight, bias = torch.zeros(2), torch.zeros(2)
    with pytest.raises(KeyboardInterrupt):
        Change({weight: torch.ones(2), bias: torch.ones(2).as_subclass(Interrupting)}).apply()
    assert not weight.any()


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed", "bf16-true", "16-true"])
def test_precisions(precision):
    module = Toy(norm=True)
    trainer(RGCHeadInit(), precision=precision).fit(module, loader())
    assert accuracy(module.float(), X, Y) > 0.95


@pytest.mark.parametrize("form", ["whole", "submodule", "in place"])
def test_compiled_modules(form):
    module = Toy()
    body, head = module.body, module.head
    if form == "submodule":
        module.head = torch.compile(head, backend="eager")
    elif form == "in place":
        head.compile(backend="eager")
    module.logits(X[:16])  # a graph from before the hooks would ignore them
    trainer(RGCHeadInit("head", **EXACT)).fit(
        torch.compile(module, backend="eager") if form == "whole" else module, loader()
    )
    assert_exact_head(body, head, X, Y)


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"fast_dev_run": True}, 500),
        ({"max_epochs": 1, "limit_train_batches": 3}, 1500),
        ({"max_epochs": 1, "overfit_batches": 2}, 1000),
        ({"max_epochs": -1, "max_steps": 2}, 2048),
        ({"max_epochs": 1}, 15_000),
        ({"max_epochs": 1, "limit_train_batches": 0}, 20_000),
        ({"max_epochs": 0}, 20_000),
    ],
)
def test_the_pass_is_bounded_by_the_run(settings, rows):
    callback = RGCHeadInit()
    trainer(callback, **settings).fit(Toy(), loader(*blobs(30_000), batch_size=500))
    assert callback.report.rows == rows


def test_the_sanity_check_sees_the_head_and_every_logger_gets_the_report(capsys):
    class Module(Toy):
        def validation_step(self, batch):
            self.seen = float((self.logits(batch[0]).argmax(1) == batch[1]).float().mean())

    module, callback, loggers = Module(), RGCHeadInit(), [CSVLogger("a"), CSVLogger("b")]
    trainer(callback, logger=loggers).fit(module, loader(), loader(batch_size=120))
    assert module.seen > 0.95
    assert str(callback.report) in capsys.readouterr().out.splitlines()
    for logger in loggers:
        with open(logger.experiment.metrics_file_path) as file:  # noqa: PTH123
            (row,) = csv.DictReader(file)
        assert {key: float(row[key]) for key in callback.report.metrics()} == callback.report.metrics()
        assert {"rgc/rows", "rgc/ridge", "rgc/scale", "rgc/held_out_accuracy", "rgc/seconds"} < row.keys()


@pytest.mark.parametrize(
    "hook", ["setup", "on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start"]
)
def test_batch_norm_frozen_in_any_hook_keeps_its_statistics_and_gets_a_head_to_match(hook):
    def freeze(self, *args, **kwargs):
        self.body[1].eval()

    module, first = type("Module", (Toy,), {hook: freeze})(norm=True), AtFirstStep()
    callback = RGCHeadInit(**EXACT | {"norm_stats": "auto"})
    trainer(callback, first, max_epochs=1).fit(module, loader())
    started = first.model(norm=True)
    assert not module.body[1].running_mean.any()
    assert_exact_head(started.body, started.head, X, Y)


@pytest.mark.parametrize("epochs", [0, 1])
def test_a_loader_that_needs_the_modules_own_on_fit_start(epochs):
    class Module(Toy):
        def on_fit_start(self):
            self.rows = X, Y

        def train_dataloader(self):
            return loader(*self.rows)

    module, first = Module(), AtFirstStep()
    trainer(RGCHeadInit(**EXACT), first, max_epochs=epochs).fit(module)
    started = first.model() if epochs else module
    assert_exact_head(started.body, started.head, X, Y)


def test_weights_loaded_and_batches_changed_in_late_hooks_get_a_head_to_match():
    class Module(Toy):
        def on_train_start(self):
            self.body.load_state_dict(network()[0].state_dict())

    class Shifting(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            batch[0] += 3

    for module, rows in ((Module(), X), (Shifting(), X - 3)):
        trainer(RGCHeadInit(**EXACT), first := AtFirstStep(), max_epochs=1).fit(module, loader(rows, Y))
        assert_exact_head(first.model().body, first.model().head, X, Y)
        assert "on_train_batch_start" not in vars(module)


def test_a_trained_model_loaded_in_a_late_hook_is_kept():
    trained, callback, first = Toy(), RGCHeadInit(), AtFirstStep()
    trainer(max_epochs=5).fit(trained, loader())
    module = type("Module", (Toy,), {"on_train_start": lambda self: self.load_state_dict(trained.state_dict())})()
    trainer(callback, first, max_epochs=1).fit(module, loader())
    assert callback.report.status == "kept"
    torch.testing.assert_close(first.state, trained.state_dict(), rtol=0, atol=0)


def finders():
    return [
        lambda: [],
        lambda: [callbacks.LearningRateFinder(num_training_steps=15, update_attr=False)],
        lambda: [callbacks.BatchSizeFinder(max_trials=2)],
    ]


@pytest.mark.parametrize("finder", finders())
@pytest.mark.parametrize("finder_first", [False, True])
def test_a_fresh_run_is_solved_and_a_resumed_one_is_not_with_or_without_a_finder(finder, finder_first):
    def fit(epochs, **resume):
        callback, first = RGCHeadInit(overwrite=True, **EXACT), AtFirstStep()
        both = [*finder(), callback] if finder_first else [callback, *finder()]
        run = trainer(*both, first, max_epochs=epochs)
        run.fit(Tunable(), **resume)
        return run, callback.report, first.model()

    run, report, started = fit(1)
    assert report.status == "solved"
    assert_exact_head(started.body, started.head, X, Y)
    run.save_checkpoint("one.ckpt")
    _, report, resumed = fit(2, ckpt_path="one.ckpt", weights_only=True)
    assert report.status == "skipped"
    assert torch.equal(resumed.head.weight, run.lightning_module.head.weight)


def test_a_fit_after_the_tuner_is_solved():
    callback, module = RGCHeadInit(), Tunable()
    run = trainer(callback, max_epochs=1)
    Tuner(run).lr_find(module, num_training=15, update_attr=False)
    run.fit(module)
    assert callback.report.status == "solved"


def test_a_checkpoint_from_step_zero_is_resumed_and_a_loaded_one_is_kept():
    run, callback = trainer(RGCHeadInit()), RGCHeadInit()
    run.fit(Toy(), loader())
    run.save_checkpoint("zero.ckpt")
    trainer(callback).fit(Toy(), loader(), ckpt_path="zero.ckpt")
    assert callback.report.status == "skipped"
    loaded = Toy.load_from_checkpoint("zero.ckpt")
    before = snapshot(loaded)
    trainer(callback := RGCHeadInit()).fit(loaded, loader())
    assert callback.report.status == "kept"
    assert snapshot(loaded) == before


def test_one_callback_skips_a_second_fit_and_solves_each_new_fold():
    callback, module = RGCHeadInit(overwrite=True), Toy()
    fresh, statuses = copy.deepcopy(module.state_dict()), []
    for prepare in (lambda: module, lambda: module, lambda: module.load_state_dict(fresh) and module, Toy):
        trainer(callback, max_epochs=1).fit(prepare(), loader())
        statuses.append(callback.report.status)
    assert statuses == ["solved", "skipped", "solved", "solved"]


@pytest.mark.parametrize(
    "averaging",
    [
        lambda: callbacks.EMAWeightAveraging(update_starting_at_step=1000),
        lambda: callbacks.EMAWeightAveraging(decay=0.9999),
        lambda: callbacks.StochasticWeightAveraging(1e-6, swa_epoch_start=1, device=None),
    ],
)
def test_weight_averages_start_from_the_solved_head(averaging):
    module = Tunable(norm=True)
    module.lr = 1e-6
    trainer(averaging(), RGCHeadInit(), max_epochs=2).fit(module)
    assert accuracy(module, X, Y) > 0.95


def test_a_modules_own_timm_average_is_no_second_head_and_gets_the_solved_one():
    class Module(Toy):
        def __init__(self):
            super().__init__()
            self.model = network()
            self.ema = ModelEmaV3(self.model)

        def logits(self, inputs):
            return self.model(inputs)

    module = Module()
    trainer(RGCHeadInit()).fit(module, loader())
    assert accuracy(module.ema.module, X, Y) > 0.95


def test_an_average_in_training_mode_gets_the_new_running_statistics_too():
    class Module(Toy):
        def __init__(self):
            super().__init__()
            self.model = network(norm=True)
            self.average = torch.optim.swa_utils.AveragedModel(self.model)

        def logits(self, inputs):
            return self.model(inputs)

    module = Module()
    trainer(RGCHeadInit()).fit(module, loader())
    assert module.model[0][1].running_mean.any()
    torch.testing.assert_close(module.average.module.state_dict(), module.model.state_dict())


def test_a_head_that_will_train_under_batch_statistics_is_half_as_sharp():
    def scale(norm_trains):
        torch.manual_seed(0)
        module = Toy(norm=True)
        # Its running statistics are those of the one batch, so both modes give the same features.
        module.body[1].running_var, module.body[1].running_mean = torch.var_mean(
            module.body[0](X).data, 0, correction=0
        )
        module.body[1].train(norm_trains)
        trainer(callback := RGCHeadInit(), max_epochs=1).fit(module, loader(X, Y, batch_size=len(X)))
        return callback.report.scale

    assert scale(norm_trains=True) == pytest.approx(scale(norm_trains=False) / 2, rel=1e-3)


def test_backbone_finetuning():
    module, callback = Tunable(norm=True), RGCHeadInit(disable_head_lr_multiplier=True)
    module.backbone = module.body
    trainer(callbacks.BackboneFinetuning(1), callback, max_epochs=2).fit(module)
    assert callback.report.status == "solved"
    assert accuracy(module, X, Y) > 0.95


def test_the_pytorch_lightning_package():
    methods = {name: getattr(Toy, name) for name in ("logits", "training_step", "configure_optimizers")}
    module = type("Module", (pytorch_lightning.LightningModule,), methods)()
    module.body, module.head = network()
    trainer(RGCHeadInit(**EXACT), package=pytorch_lightning).fit(module, loader())
    assert_exact_head(module.body, module.head, X, Y)
