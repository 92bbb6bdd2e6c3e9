class HeadInitError(ValueError):
    """The model or its data cannot be given a head as they are. The message says what to pass."""
