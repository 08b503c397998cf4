"""Keeps one caller's heavy work from taking the processors that everyone's rounds need."""

import contextlib
import os
import threading

_NICENESS = 15  # about a thirtieth of a contended core


def step_back(thread_id: int | None = None) -> None:
    """Lower a thread's priority, for good: by default, this thread's."""
    with contextlib.suppress(OSError):  # it has ended, or is lower already
        os.setpriority(os.PRIO_PROCESS, thread_id or threading.get_native_id(), _NICENESS)
