"""Check arguments, and pass them on."""

import inspect
from collections.abc import Callable
from typing import Any

_RANGES: dict[str, Callable[[float], bool]] = {
    "at least 0": lambda value: value >= 0,
    "at least 1": lambda value: value >= 1,
    "from 0 to 1": lambda value: 0 <= value <= 1,
    "at least 0 and under 1": lambda value: 0 <= value < 1,
    "above 0 and at most 1": lambda value: 0 < value <= 1,
}


def expect(allowed: str, **arguments: float | None) -> None:
    """Raise unless each of `arguments` is None or in the range that `allowed` describes."""
    for name, value in arguments.items():
        if value is not None and not _RANGES[allowed](value):
            raise ValueError(f"Expected `{name}` to be {allowed}, got {value}.")


def expect_one_of(choices: tuple[Any, ...], **arguments: Any) -> None:
    for name, value in arguments.items():
        if value not in choices:
            raise ValueError(f"Expected `{name}` to be one of {choices}, got {value!r}.")


def taken_by(cls: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the `arguments` that `cls` takes. Callers spell them out again, for editors and for the command line."""
    return {name: arguments[name] for name in inspect.signature(cls).parameters}
