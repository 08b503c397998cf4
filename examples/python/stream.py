"""Streams an answer from a running orchestrator."""

import os

from specserve.client import Client

with Client(os.environ.get("SPECSERVE_ADDRESS", "localhost:50050")) as client:
    messages = [{"role": "user", "content": "Name three rivers."}]
    for part in client.stream(messages=messages, max_tokens=40, temperature=0):
        print(part.text, end="", flush=True)
    print(f"\n[{part.finish_reason}]")
