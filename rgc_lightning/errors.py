"""The exceptions of a head initialisation."""


class HeadInitError(ValueError):
    """The model or its data cannot be given a head as they are. The message says why, and what to pass."""


class StopStep(BaseException):
    """Ends a step early, and carries a result out. It is no `Exception`, so the user's own handlers let it through."""
