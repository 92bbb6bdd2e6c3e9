"""Weights & Biases. It is imported, and anything is sent, only when the user asks for it."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from rgc_lightning.console import say
from rgc_lightning.runs.settings import DEFAULT_PROJECT, Settings


def project_of(settings: Settings) -> str | None:
    """Return the [ENTITY/]PROJECT that `settings` log to, if any. A config may also say `wandb: true` or `false`."""
    asked = settings.get("wandb") or "false"
    return {"false": None, "true": DEFAULT_PROJECT}.get(asked.lower(), asked)


def require(package: str) -> None:
    if not find_spec(package):
        raise ModuleNotFoundError("W&B needs an extra: pip install wandb wandb-workspaces")


def is_logged_in() -> bool:
    import wandb

    # `login` says False while a run is active.
    return wandb.run is not None or wandb.login(prompt=False, verify=False)


def create_logger(project: str, folder: Path, run_id: str, **settings: Any) -> WandbLogger:
    """Return a logger that keeps its files in `folder`, and continues the run `run_id` if there is one."""
    require("wandb")
    import wandb

    if wandb.setup().settings.mode == "online" and not is_logged_in():
        say(f"W&B has no login, so this run is kept offline. Send it later with `wandb sync {folder}/wandb/offline-*`.")
        settings["mode"] = "offline"
    rank_zero_only(folder.mkdir)(parents=True, exist_ok=True)
    entity, _, name = project.rpartition("/")
    return WandbLogger(save_dir=folder.absolute(), id=run_id, project=name, entity=entity or None, **settings)
