"""Time a job by the clock and in CPU seconds, which other work on the machine changes far less."""

import os
import time

from benchmarks.measuring import now


def _cpu_seconds():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def timed(job):
    """Return the seconds that `job` takes, and its result. CPU seconds count all its threads and child processes."""
    wall, cpu = now(), _cpu_seconds()
    result = job()
    return {"seconds": now() - wall, "cpu_seconds": _cpu_seconds() - cpu}, result
