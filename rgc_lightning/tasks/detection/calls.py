"""End a computation at one of its calls."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn

from rgc_lightning.capture.state import patched_method
from rgc_lightning.errors import StopStep


class Stopped(NamedTuple):
    result: Any = None
    error: Exception | None = None


def run_until(owner: Any, method: str, work: Callable[[], Any], instead: Callable[..., Any]) -> Stopped | Any:
    """Run `work` until it calls `owner`'s `method`, and return what `instead` makes of the arguments, as `Stopped`.

    If there is no such call, return what `work` returns. `instead` runs inside the call, under any autocast that `work`
    has entered, and may use the real method. The method is patched, because a hook would miss `module.forward(...)`,
    which is how PEFT and some users call a model.
    """

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        patch.close()
        try:
            outcome = Stopped(instead(*args, **kwargs))
        except Exception as error:  # carried past any handlers in `work`
            outcome = Stopped(error=error)
        raise StopStep(outcome)

    with ExitStack() as patch:
        patch.enter_context(patched_method(owner, method, stop))
        try:
            outcome = work()
        except StopStep as stopped:
            (outcome,) = stopped.args
    if isinstance(outcome, Stopped) and outcome.error is not None:
        raise outcome.error
    return outcome
