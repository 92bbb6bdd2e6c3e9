"""End a computation at one of its calls."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn, TypeVar

from rgc_lightning.heads.state import replaced_method

T = TypeVar("T")


class _Reached(BaseException):
    """Carries a result or an error out. It is no `Exception`, so that the user's own handlers let it through."""


def run_until(owner: Any, method: str, work: Callable[[], Any], instead: Callable[..., T]) -> T | None:
    """Run `work` until it calls `owner`'s `method`, and return what `instead` makes of the arguments; None if no call.

    `instead` runs inside the call, under any autocast that `work` has entered, and may use the real method. The method
    is replaced, as a hook would miss `module.forward(...)`, which is how PEFT and some users call a model.
    """
    replacement = ExitStack()

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        replacement.close()
        try:
            result = instead(*args, **kwargs)
        except Exception as error:
            raise _Reached(None, error) from None
        raise _Reached(result, None)

    with replacement:
        replacement.enter_context(replaced_method(owner, method, stop))
        try:
            work()
            return None
        except _Reached as reached:
            result, error = reached.args
    if error is not None:
        raise error
    return result
