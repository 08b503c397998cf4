"""Spares Triton's interpreter the work that takes most of its time, and changes no result."""

import dataclasses
import threading

from triton.runtime import interpreter


def speed_up():
    # It would work out each overflow check, and then assert it only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_once_per_launch()


def _patch_once_per_launch():
    """It would patch its language again at every nested call."""
    patch, launch, state = (
        interpreter._patch_lang,
        interpreter.GridExecutor.__call__,
        threading.local(),
    )

    def start(*arguments, **named):
        state.patched = set()
        return launch(*arguments, **named)

    def patch_once(function):
        if function.__module__ in state.patched:
            return None
        state.patched.add(function.__module__)
        return patch(function)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, start
