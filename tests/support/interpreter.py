"""Triton's interpreter patches its language at every nested call, which takes most of its time."""

import threading

from triton.runtime import interpreter


def patch_once_per_launch():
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
