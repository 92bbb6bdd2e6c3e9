"""The callback."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple, override

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from rgc_lightning.arguments import taken_by
from rgc_lightning.callback.learning_rate import GroupPair, disable_multiplier, warn_if_apart
from rgc_lightning.callback.training import has_late_hooks, overrides, solve_in_trainer
from rgc_lightning.capture.layers import named_modules
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.capture.state import Change, fingerprint, patched_method, training_norms
from rgc_lightning.console import say
from rgc_lightning.gaussian.discriminant import Priors
from rgc_lightning.heads import HeadInitError, HeadReport
from rgc_lightning.tasks.task import Calibration, NormStats, OnUnsupported, Options, Solver

_SHARDING_STRATEGIES = {"DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy", "XLAFSDPStrategy"}
_RESUMED = "The run is resumed from a checkpoint."


class _Provisional(NamedTuple):
    """A change, and how to tell that a later hook has altered the model that it was solved for."""

    change: Change
    conditions: tuple[Any, ...]
    has_changed: Callable[[], bool] | None


class RGCHeadInit(Callback):
    """Start fine-tuning from a head solved in closed form instead of a random one.

    At fit start it streams the training data through the model once, solves each head for the loss that
    `training_step` applies to it, and checks the result against that loss. It changes the heads, the running statistics
    of norm layers that are about to train and, when asked, the head's learning rate; after an error, nothing. The
    outcome is printed, logged and kept in `report`.

    Args:
        head: Dotted name of the head, or a list of names. By default, each layer that the loss reads.
        ridge: The epsilon added to the covariance's diagonal, or "auto" to choose it by leave-one-out.
        calibration: How sharp the logits are. "auto": soft enough to fine-tune from, or "predictive" if the backbone
            will not train. "predictive": calibrated on held-out rows. "pretrained": like the pretrained head, as in the
            paper. "none": the Gaussian model's own.
        reference: The head that "pretrained" matches. By default it is reloaded through timm.
        priors: "empirical" for the class frequencies that the loss sees, or "uniform" as in the paper.
        norm_stats: "auto" runs each norm layer as it will train; "running" uses running statistics, as in the paper.
        solver: "gaussian" is the closed form. "logistic" goes on from it to logistic regression, on the sampled rows.
        max_samples: The most samples to read; None for all. "auto" bounds the pass on large sets and short runs.
        dataloader: Batches to solve from instead of the training loader's.
        get_labels: Takes a batch to its labels, if they are neither `batch[1]` nor under a key like "label".
        forward: Takes the module and a batch to logits, in place of `training_step`. For a detector, it only has to
            call that with images and targets.
        ignore_index: Rows with this label are left out, as are rows that the loss ignores.
        disable_head_lr_multiplier: Give the head's parameter groups the backbone's learning rate and schedule.
        overwrite: Replace a head that is trained already, or frozen. A resume or a second `fit` never does.
        on_unsupported: "raise" a `HeadInitError` for a model or data that cannot be solved, or "skip" with one line.
    """

    def __init__(
        self,
        head: str | list[str] | None = None,
        *,
        ridge: float | Literal["auto"] = "auto",
        calibration: Calibration = "auto",
        reference: nn.Module | None = None,
        priors: Priors = "empirical",
        norm_stats: NormStats = "auto",
        solver: Solver = "gaussian",
        max_samples: int | Literal["auto"] | None = "auto",
        dataloader: Iterable[Any] | None = None,
        get_labels: Callable[[Any], Any] | None = None,
        forward: Callable[[Any, Any], Any] | None = None,
        ignore_index: int = -100,
        disable_head_lr_multiplier: bool = False,
        overwrite: bool = False,
        on_unsupported: OnUnsupported = "raise",
    ) -> None:
        self.options = Options(**taken_by(Options, locals()))
        self.dataloader = dataloader
        self.disable_head_lr_multiplier = disable_head_lr_multiplier
        self.report: HeadReport | None = None
        self._left_behind: dict[str, Tensor] = {}  # the heads' weights when the last `fit` ended
        self._reset()

    def _reset(self) -> None:
        self._heads: list[str] = []
        self._skip_reason = ""
        self._postponed = False
        self._unhook = ExitStack()
        self._provisional: _Provisional | None = None  # until the first step
        self._keeps_multiplier = not self.disable_head_lr_multiplier
        self._matched_groups: list[GroupPair] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_provisional": None}  # a spawned loader worker may be sent the whole Trainer

    @property
    @override
    def state_key(self) -> str:
        return self._generate_state_key(head=self.options.head_names)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"heads": self._heads}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._heads = state_dict["heads"] or self._heads
        self._skip_reason = self._skip_reason or (_RESUMED if self._heads else "")

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Latched, because the learning-rate and batch-size finders load checkpoints of their own at fit start.
        self._skip_reason = self._skip_reason or (_RESUMED if checkpoint["global_step"] > 0 else "")

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self.report = None
        self._reset()
        if sharding := _SHARDING_STRATEGIES.intersection(cls.__name__ for cls in type(trainer.strategy).__mro__):
            reason = (
                f"RGCHeadInit cannot write a head that {min(sharding)} shards. Remove the callback, and call "
                "`init_head(model, dataloader)` before the model is wrapped."
            )
            if self.options.on_unsupported == "raise":
                raise HeadInitError(reason)
            self._skip_reason = reason

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._skip_reason and self._is_second_fit(pl_module):
            self._heads, self._skip_reason = list(self._left_behind), "An earlier `fit` has started this head already."
        if self._skip_reason:
            self._publish(trainer, HeadReport(status="skipped", heads=tuple(self._heads), notes=(self._skip_reason,)))
            return
        try:
            self._solve(trainer, pl_module, may_change=has_late_hooks(trainer))
        except HeadInitError:
            raise
        except Exception as error:
            # The loader or the step may need something that is set up later. If not, the error comes back then.
            is_unset = isinstance(error, AttributeError | TypeError)
            self._postponed = _on_any_rank(trainer, is_unset or has_late_hooks(trainer))
            if not self._postponed:
                raise
            say(f"RGC cannot run yet ({type(error).__name__}), and tries again before the first step.")
        if 0 in (trainer.max_epochs, trainer.max_steps) and overrides(pl_module, "on_fit_start"):
            self._settle_after(trainer, pl_module, "on_fit_start")  # the last hook of a run that takes no step

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Again, because a checkpoint or a finder has replaced the optimisers' state since fit start.
        self._disable_multiplier(trainer, pl_module)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unhook.close()
        if self._provisional is None and not self._postponed:
            return
        # The module's own batch hook runs after every callback's, and is the last that can freeze BatchNorm, load
        # weights or write to the batch.
        transfer, arrived = trainer.strategy.batch_to_device, []

        def transfer_and_note(*args: Any, **kwargs: Any) -> Any:
            arrived.append(fingerprint(batch := transfer(*args, **kwargs)))
            return batch

        self._unhook.enter_context(patched_method(trainer.strategy, "batch_to_device", transfer_and_note))
        self._settle_after(trainer, pl_module, "on_train_batch_start", lambda batch: fingerprint(batch) not in arrived)

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if self._matched_groups and trainer.global_step >= 2:
            warn_if_apart(self._matched_groups)
            self._matched_groups = []

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unhook.close()
        if self._postponed:
            self._settle(trainer, pl_module)
        self._remember_heads(pl_module)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._unhook.close()
        if trainer.state.fn == "fit":
            self._remember_heads(pl_module)

    def _solve(self, trainer: Trainer, module: LightningModule, **circumstances: bool) -> None:
        report, change, has_changed = solve_in_trainer(trainer, self.options, self.dataloader, **circumstances)
        try:
            change.apply()
            self._heads = list(report.heads)
            self._publish(trainer, report)
        except BaseException:
            change.revert()
            self._heads = []
            raise
        if report.status != "skipped":
            self._provisional = _Provisional(change, self._conditions(module, change), has_changed)

    def _settle_after(
        self, trainer: Trainer, module: LightningModule, name: str, is_altered: Callable[[Any], bool] | None = None
    ) -> None:
        """Settle once the module's hook `name` has run. `is_altered` says whether a hook wrote to its batch."""
        hook = getattr(module, name)

        def hook_then_settle(*args: Any) -> Any:
            self._unhook.close()
            response = hook(*args)
            self._settle(trainer, module, _on_any_rank(trainer, is_altered is not None and is_altered(args[0])))
            return response

        self._unhook.enter_context(patched_method(module, name, hook_then_settle))

    def _settle(self, trainer: Trainer, module: LightningModule, batch_hooks: bool = False) -> None:
        """Solve now if that had to wait, or again if a hook has changed the model or its batches."""
        needed, self._postponed = self._postponed or batch_hooks, False
        if self._provisional:
            change, conditions, has_changed = self._provisional
            needed |= conditions != self._conditions(module, change)
            needed = _on_any_rank(trainer, needed) or _on_any_rank(trainer, bool(has_changed and has_changed()))
            if needed:
                change.withdraw()
        if needed:
            self._solve(trainer, module, batch_hooks=batch_hooks)
        self._provisional = None

    def _conditions(self, module: LightningModule, change: Change) -> tuple[Any, ...]:
        norms = training_norms(module) if self.options.norm_stats == "auto" else []
        return norms, [each.requires_grad for each in change.values], fingerprint(list(module.parameters()))

    def _publish(self, trainer: Trainer, report: HeadReport) -> None:
        self._disable_multiplier(trainer, trainer.lightning_module)
        self.report = report
        say(str(report))
        if report.status != "skipped":
            for logger in trainer.loggers:
                logger.log_metrics(report.metrics(), step=trainer.global_step)

    def _head_weights(self, module: LightningModule, names: Iterable[str]) -> dict[str, Tensor]:
        modules = named_modules(module)
        return {
            name: torch.cat([each.detach().flatten() for each in modules[name].parameters()]).cpu()
            for name in names
            if name in modules
        }

    def _remember_heads(self, module: LightningModule) -> None:
        self._left_behind = self._head_weights(module, self._heads)
        self._provisional = None

    def _is_second_fit(self, module: LightningModule) -> bool:
        # By value, so that a new fold is solved whether it brings a new model or resets the old one.
        weights = self._head_weights(module, self._left_behind)
        return bool(weights) and all(torch.equal(weight, self._left_behind[name]) for name, weight in weights.items())

    def _disable_multiplier(self, trainer: Trainer, module: LightningModule) -> None:
        names = self._heads or [name for name in self.options.head_names if name in named_modules(module)]
        if self._keeps_multiplier or not names:
            return
        try:
            self._matched_groups = disable_multiplier(trainer, module, names)
        except HeadInitError as error:
            if self.options.on_unsupported == "raise":
                raise
            self._keeps_multiplier = True
            say(f"RGC leaves the learning rates as they are. {error}")


def _on_any_rank(trainer: Trainer, condition: bool) -> bool:
    return any(Ranks(trainer.world_size > 1).gather(condition))
