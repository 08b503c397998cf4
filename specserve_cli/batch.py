"""Runs many prompts at once, and gives their results in order."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tqdm import tqdm

from specserve.client import Client
from specserve.errors import SpecserveError
from specserve_cli.display import harmless
from specserve_cli.prompts import Prompt

Composer = Callable[[Prompt], dict[str, Any]]


def composer(client: Client, defaults: dict[str, Any], is_raw: bool = False) -> Composer:
    """A prompt's options for the client. It is a chat message if its model has a template."""

    @functools.cache
    def is_chat(model: str) -> bool:
        return client.info(model).has_chat_template and not is_raw

    default = defaults.get("model") or ""
    is_chat(default)  # what would fail every prompt is reported once
    return lambda prompt: prompt.request(
        defaults, is_chat(str(prompt.options.get("model", default)))
    )


def run_prompts[T](
    prompts: Sequence[Prompt], run: Callable[[Prompt], T], concurrency: int, title: str
) -> Iterator[tuple[Prompt, T | SpecserveError]]:
    """A prompt that fails is reported by its line, and the others go on."""
    with tqdm(total=len(prompts), desc=title, unit="prompt", disable=None, leave=False) as progress:

        def attempt(prompt: Prompt) -> T | SpecserveError:
            try:
                return run(prompt)
            except SpecserveError as error:
                return error
            finally:
                progress.update()

        pool = ThreadPoolExecutor(concurrency)
        try:
            for prompt, result in zip(prompts, pool.map(attempt, prompts), strict=True):
                with progress.external_write_mode():
                    if isinstance(result, SpecserveError):
                        print(
                            f"error: line {prompt.line}: {harmless(str(result))}", file=sys.stderr
                        )
                    yield prompt, result
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # closing the client ends the rest
