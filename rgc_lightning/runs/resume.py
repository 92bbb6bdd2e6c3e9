"""The settings that a checkpoint brings with it, and which of them flags may change."""

from typing import Any

from rgc_lightning.runs.folder import RunFolder
from rgc_lightning.training.checkpoints import kind_of

_FREE = ("data.root", "data.images", "data.cache_dir", "data.cache_gb", "model.compile")
_FIXED = ("model", "data", "rgc", "init", "seed_everything")


def run_record(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return what `RunFolder` stored, which is nothing in a checkpoint from a plain Trainer."""
    return checkpoint.get("callbacks", {}).get(RunFolder.__qualname__, {})


def stored_settings(checkpoint: dict[str, Any], command: str, model_class: type) -> dict[str, Any]:
    """Return the settings that stand in for the defaults when `command` starts from `checkpoint`."""
    settings = run_record(checkpoint).get("settings")
    if settings is None:
        if (kind := kind_of(checkpoint)) is None:
            return {}
        arguments, is_expected = checkpoint["hyper_parameters"], kind == getattr(model_class, "kind", kind)
        return {"model": arguments if is_expected else {"class_path": kind, "init_args": arguments}}
    if command == "fit":
        return settings
    return {
        "model": settings["model"],
        "data": settings["data"],
        "trainer": {"precision": settings["trainer"]["precision"]},
    }


def path_in(config: Any, key: str) -> str:
    """Return where `config` holds a setting such as "data.root", which is deeper if it names the section's class."""
    section, _, name = key.partition(".")
    return f"{section}.init_args.{name}" if f"{section}.class_path" in config else key


def drop_superseded(stored: dict[str, Any], config: Any) -> None:
    """Clear stored settings in `config` that would silently defeat a flag that has changed."""
    before = _flattened(stored)
    for changed, companion, neutral in (
        ("data.root", "data.images", None),
        ("trainer.max_steps", "trainer.max_epochs", None),
        ("trainer.max_epochs", "trainer.max_steps", -1),
    ):
        if changed in before and config.get(path_in(config, changed)) not in (before[changed], None, -1):  # noqa: SIM102
            if (path := path_in(config, companion)) in config and config[path] == before.get(companion):
                config[path] = neutral


def refuse_changes(stored: dict[str, Any], asked: dict[str, Any], command: str) -> None:
    """Raise if `asked` differs from `stored` where the checkpoint's state would silently win, or lose its meaning."""
    free = _FREE if command == "fit" else (*_FREE, "data.batch_size", "data.format")
    before, after = _flattened(stored), _flattened(asked)
    for key, value in before.items():
        if key.split(".")[0] in _FIXED and key not in free and after.get(key, value) != value:
            raise ValueError(
                f"The checkpoint has {key}={value!r}, so --{key} {after[key]} cannot apply to it. Leave the flag out, "
                "or start a new run."
            )


def _flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key not in ("backbone_args", "network_args"):
            flat |= _flattened(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
