"""A `--help` that fits on a few screens."""

import argparse
from typing import Any, override

from jsonargparse import DefaultHelpFormatter

_TRAINER_FLAGS = {
    "max_epochs": "Epochs to train. By default 10, or 0 for `solve` and for a frozen backbone with RGC.",
    "max_steps": "Steps to train, in place of epochs.",
    "precision": "Such as 32-true or bf16-mixed. By default the fastest that the hardware has.",
    "accelerator": "Such as cpu or gpu.",
    "devices": "How many devices to train on.",
    "default_root_dir": "Where run folders go.",
}


class ConciseHelp(DefaultHelpFormatter):
    """Leaves out types, second spellings and all but the usual Trainer flags."""

    @override
    def add_usage(self, *args: Any, **kwargs: Any) -> None:
        self.add_text(f"usage: {self._prog} [--config FILE] [--NAME VALUE ...]")

    @override
    def add_argument(self, action: argparse.Action) -> None:
        section, _, name = action.dest.partition(".")
        is_group = section in ("trainer", "model", "data", "rgc") and not name
        text = _TRAINER_FLAGS.get(name) if section == "trainer" else action.help
        if is_group or name.endswith("help") or not text or text == argparse.SUPPRESS:
            return
        if not any(action.default is nothing for nothing in (None, argparse.SUPPRESS)) and action.default != -1:
            text = f"{text} Default: {action.default}."
        flags = [flag for flag in action.option_strings if not flag.endswith("+") and ":" not in flag]
        super().add_argument(argparse.Action(flags, action.dest, nargs=0, help=text))

    @override
    def _expand_help(self, action: argparse.Action) -> str:
        return action.help or ""

    @override
    def _format_action_invocation(self, action: argparse.Action) -> str:
        return ", ".join(action.option_strings)
