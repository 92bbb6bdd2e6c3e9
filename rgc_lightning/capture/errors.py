class HeadInitError(ValueError):
    """The model or its data cannot be given a head as they are. The message says what to pass."""


class SkippedBatch(HeadInitError):
    """The step did not take a batch as far as the head. It may yet take a later one."""
