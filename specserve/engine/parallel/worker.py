"""A rank after the first. It holds no sessions: it runs the passes that it is sent."""

import logging
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection

import torch

from specserve.engine.cache import sizing
from specserve.engine.devices import open_device
from specserve.engine.executor import Executor
from specserve.engine.loader import load_share
from specserve.errors import SetupError


def serve(connection: Connection) -> None:
    settings, checkpoint, ranks = connection.recv()
    ops = open_device(settings.device, settings.threads)
    model = load_share(settings, ops, checkpoint, ranks)
    torch.set_num_threads(1)
    executor = Executor(model, ops, sizing.plan(model, ops, settings.cache_bytes))
    with torch.inference_mode():
        while True:
            name, *arguments = connection.recv()
            getattr(executor, name)(*arguments)


def _end_with_the_first_rank() -> None:
    """In a thread of its own, since the main one may be waiting in a collective."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(os.EX_OK)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_first_rank, daemon=True).start()
    try:
        serve(Connection(int(sys.argv[1])))
    except EOFError:
        os._exit(os.EX_OK)
    except Exception as error:
        logging.error("%s", error, exc_info=not isinstance(error, SetupError))
        os._exit(os.EX_SOFTWARE)
