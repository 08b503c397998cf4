"""The playground in a browser, behind nginx."""

import asyncio
import threading
import time
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from specserve.rpc.security import Access
from specserve.rpc.server import Listening
from tests.support.browser import open_page
from tests.support.cluster import Cluster
from tests.support.proxy import nginx
from tests.support.talking import FAMILIES, Talker

MARKUP = "<img src=x onerror=alert(1)> and a few more words, to be timed"


@pytest.fixture
def serve(model, tmp_path):
    """The services run in a thread, since the browser's calls block."""
    loop, cluster = asyncio.new_event_loop(), Cluster()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def run(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    def start(keys=()):
        listening = Listening(access=Access(keys), drain_seconds=0)
        talker = run(Talker(FAMILIES["hermes"]).start(cluster, model, listening=listening))
        talker.says(f"<think>hm</think>{MARKUP}")
        proxy = cluster.enter_context(nginx(cluster.front.http.url, tmp_path))
        return SimpleNamespace(talker=talker, proxy=proxy, cluster=cluster, run=run)

    yield start
    run(cluster.aclose())
    loop.call_soon_threadsafe(loop.stop)


def send(page, text, expected, button="#generate"):
    page.fill("#prompt", text)
    page.click(button)
    expect(page.locator("#verdict")).to_contain_text(expected, timeout=20_000)


def test_a_chat_with_its_settings_and_the_race(serve):
    served = serve()
    with open_page(f"{served.proxy}/chat/") as (page, complaints):
        for name, value in {"system": "Be brief", "seed": "5", "gamma": "3"}.items():
            page.fill(f"#{name}", value)
        page.reload()
        page.fill("#prompt", "First?")
        page.press("#prompt", "Control+Enter")
        expect(page.locator("#verdict")).to_have_text("Seed 5.")
        assert (page.inner_text(".text"), page.locator("img").count()) == (MARKUP, 0)
        assert page.locator(".text .draft").count() > 10
        expect(page.locator(".thinking")).to_be_hidden()
        page.click("summary")
        assert page.inner_text(".thinking") == "hm"

        send(page, "Second?", "the speed of plain decoding", "#compare")
        assert "The texts match." in page.inner_text("#verdict")
        turns = f"system:Be brief</s><s>user:First?</s><s>assistant:hm{MARKUP}</s><s>user:Second?"
        assert turns in served.talker.prompts[-1]

        page.click("#clear")
        page.fill("#max-tokens", "1")
        send(page, "Third?", "both runs were plain", "#compare")
        assert "First?" not in served.talker.prompts[-1]
        assert "cut off at the token limit" in page.inner_text(".speculative .figures")
        page.fill("#seed", "five")
        send(page, "Fourth?", "The seed must be a whole number")
        assert complaints == []


def test_a_stream_is_not_buffered_and_can_be_stopped(serve):
    served = serve()
    served.talker.reply = lambda _: time.sleep(0.1) or "~" * 300
    with open_page(f"{served.proxy}/chat/") as (page, _):
        page.fill("#gamma", "0")
        page.fill("#prompt", "Slowly")
        page.click("#generate")
        page.wait_for_selector(".text span")
        assert len(page.inner_text(".text")) < 10  # nginx's buffer would hold about 20 events
        page.click("#stop")
        expect(page.locator("#verdict")).to_have_text("Stopped.")
    served.run(served.cluster.wait_until_empty())


def test_each_failure_is_put_in_plain_words(serve):
    served = serve(keys=["secret"])
    draft, target = served.cluster.nodes
    with open_page(f"{served.proxy}/impatient/") as (page, _):
        expect(page.locator("#verdict")).to_have_text("This server needs an API key.")
        page.fill("#key", "wrong")
        send(page, "Hello", "That API key is not right.")
        page.fill("#key", "secret")
        served.run(draft.server.stop(grace=0))
        send(page, "Hello", "No draft tokens were used", "#compare")
        send(page, "~" * 5000, "maximum context length")
        assert len(page.input_value("#prompt")) == 5000

        served.run(target.server.stop(grace=0))
        send(page, "Anyone?", "Waiting for")
        page.click("#stop")
        expect(page.locator("#verdict")).to_have_text("Stopped.")
        send(page, "Anyone?", "The proxy gave up waiting for the server.")
        served.run(served.cluster.front.http.stop())
        send(page, "Anyone?", "The proxy cannot reach the server.")
