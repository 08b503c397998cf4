"""The `specserve` command, as real processes."""

import json
import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import grpc
import psutil
import pytest

from specserve import v1
from specserve.client import Client
from specserve.errors import InvalidRequest, Unavailable
from specserve_cli import bench, display, main
from specserve_cli.prompts import Prompt
from tests.support import tiny
from tests.support.browser import open_page
from tests.support.processes import COMMAND, Processes, free_port, wait_for, wait_for_replicas

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def run(*arguments, environment=None, input=""):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (environment or {}), input=input, **PIPES)


def start_up(processes, *flags, drafts=1):
    address = f"127.0.0.1:{free_port()}"
    ports = {"SPECSERVE_PORT": address.split(":")[1], "SPECSERVE_HTTP_PORT": str(free_port())}
    process = processes.start(
        "up", *flags, "--log-level", "warning", "--cache-gb", 0.1, environment=ports, **PIPES
    )
    wait_for_replicas(address, targets=1, drafts=drafts)
    return SimpleNamespace(
        process=process, address=address, url=f"http://127.0.0.1:{ports['SPECSERVE_HTTP_PORT']}"
    )


@pytest.fixture(scope="module")
def up(model):
    with Processes() as processes:
        yield start_up(processes, "--target", model(), "--draft", model(noise=0.05))


def test_generate_starts_its_own_services_with_the_familiar_spellings(model, tmp_path):
    models = [
        "--target_model_name",
        model("bloom"),
        "--approx_model_name",
        model("bloom", noise=0.05),
    ]
    result = run(
        "generate",
        "--input",
        "the cat",
        *models,
        "-M",
        9,
        "-g",
        3,
        "-s",
        0,
        "--temperature",
        0,
        "--raw",
        "--json",
        "-p",
        "--trace-file",
        trace := tmp_path / "trace.json",
    )
    response, prompt = json.loads(result.stdout), tiny.byte_level_tokenizer().encode("the cat").ids
    assert response["token_ids"] == tiny.reference_greedy(model("bloom"), prompt, 9)
    assert (response["seed"], result.returncode) == (0, 0)
    assert result.stderr == f"The trace is in {trace}; open it in Perfetto.\n"
    assert {event["pid"] for event in json.loads(trace.read_text())} == {0, 1, 2}
    assert "draft" in response["origins"]


def test_verbose_colours_tokens_and_ends_with_the_speed(up):
    flags = ["generate", "--address", up.address, "--seed", 1, "--max_tokens", 40, "--gamma", 2]
    plain, coloured = (
        run(*flags, input="\ufeffthe fox\r\n"),
        run(*flags, "the fox", "-v", environment={"FORCE_COLOR": "1", "TERM": "xterm"}),
    )
    with Client(up.address) as client:
        expected = client.generate(
            messages=[{"role": "user", "content": "the fox"}], seed=1, max_tokens=40
        )
    assert plain.stdout == expected.text.replace("\r", "\n") + "\n"
    assert all(f"\x1b[{colour}m" in coloured.stdout for colour in (31, 32, 34))
    assert "tokens/s, acceptance rate" in coloured.stderr.splitlines()[-1]


def test_a_model_cannot_send_commands_to_the_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    display.show("a\x1b]0;title\x07\tb\n")
    assert capsys.readouterr().out == "a\ufffd]0;title\ufffd\tb\n"


def test_a_bad_line_is_reported_and_the_others_finish(up, tmp_path):
    lines = [
        '{"prompt": "the", "max_tokens": 30, "ignore_eos": true, "id": "a"}',
        "{oops",
        "",
        '{"prompt": "x", "top_p": 7}',
    ]
    lines += [
        '{"token_ids": [5]}',
        '{"prompt": "x", "colour": 1}',
        '"日本語"',
        "[1]",
        '{"prompt": 5}',
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(lines))
    result = run(
        "generate", "--address", up.address, "--prompts", tmp_path / "p.jsonl", "-M", 2, "-s", 0
    )
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(r["line"], len(r.get("token_ids", []))) for r in records] == [
        (1, 30),
        (2, 0),
        (4, 0),
        (5, 2),
        (6, 0),
        (7, 2),
        (8, 0),
        (9, 0),
    ]
    assert (records[0]["id"], result.returncode) == ("a", 1)
    assert "error: line 4: top_p must be from 0 to 1, not 7" in result.stderr
    assert len(result.stderr.splitlines()) == 5


def test_bench_reads_a_file_from_windows_and_prints_its_labels_as_text(up, tmp_path):
    records = [{"prompt": "日本語", "category": "[red]翻訳\x1b"}, {"turns": ["naïve"]}]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    (tmp_path / "p.jsonl").write_bytes(lines.encode("utf-8-sig"))
    result = run("bench", "--address", up.address, "--prompts", tmp_path / "p.jsonl")
    assert (result.returncode, result.stderr) == (0, "")
    assert " [red]翻訳\ufffd " in result.stdout


def test_bench_gives_a_table_json_and_a_plot(up, tmp_path):
    questions = [
        {"question_id": n, "category": c, "turns": ["the fox", "more"]}
        for n, c in enumerate(["[b]a", "[b]a", "$x"])
    ]
    (tmp_path / "q.jsonl").write_text("\ufeff" + "\r\n".join(map(json.dumps, questions)))
    flags = [
        "bench",
        "--address",
        up.address,
        "--prompts",
        tmp_path / "q.jsonl",
        "--max-tokens",
        12,
    ]
    results = json.loads(
        run(*flags, "--json", "--gamma", 2, "--concurrency", 2, "--plot", tmp_path / "p.png").stdout
    )
    assert {name: row["plain"]["requests"] for name, row in results["categories"].items()} == {
        "[b]a": 2,
        "$x": 1,
    }
    fast, plain = results["overall"]["speculative"], results["overall"]["plain"]
    assert fast["tokens"] == plain["tokens"]
    assert fast["tokens_per_round"] > plain["tokens_per_round"] == 1
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert "[b]a" in run(*flags).stdout


def test_no_run_of_bench_finds_the_prompts_of_another_cached(up):
    prompts = [Prompt(1, {"token_ids": list(range(10, 110))})]
    with Client(up.address) as client:
        runs = [bench._run(client, prompts, {"max_tokens": 2}, 1, "") for _ in range(2)]
    assert [run[prompts[0]].response.usage.cached_tokens for run in runs] == [0, 0]


def test_the_sync_client(up):
    with Client(up.address) as client:
        parts = list(client.stream("the", seed=0, max_tokens=9))
        assert (
            "".join(part.text for part in parts)
            == client.generate("the", seed=0, max_tokens=9).text
        )
        with pytest.raises(InvalidRequest, match="gamma must be at most 32"):
            list(client.stream("the", gamma=99))
    with (
        Client(address := f"127.0.0.1:{free_port()}") as client,
        pytest.raises(Unavailable, match=address),
    ):
        client.info()


def test_the_playground_shows_a_real_race_and_its_rejected_tokens(up):
    with open_page(up.url) as (page, complaints):
        for name, value in {"seed": "5", "max-tokens": "60", "gamma": "2", "prompt": "Hi"}.items():
            page.fill(f"#{name}", value)
        page.click("#compare")
        page.wait_for_selector("#verdict:has-text('The texts match')")
        with Client(up.address) as client:
            messages = [{"role": "user", "content": "Hi"}]
            expected = client.generate(messages=messages, seed=5, max_tokens=60)
        assert "".join(page.locator(".speculative pre span").all_text_contents()) == expected.text
        assert "tokens/s" in page.inner_text(".plain .figures")
        assert not page.locator("del").first.is_visible()
        page.check("#show-rejected")
        assert page.locator("del:visible").count() > 0
        assert "% accepted" in page.inner_text(".speculative .figures")
        assert complaints == []


@pytest.mark.long
def test_benchmark_times_the_target_each_rule_and_the_draft(model):
    pair = ("--target", model(), "--draft", model(noise=0.2))
    result = run("generate", "hi", "-b", *pair, "--gamma", 2, "-M", 20, "--seed", 1)
    _, *rows = (line.replace(" alone", "").split() for line in result.stdout.splitlines())
    assert [row[0] for row in rows] == ["target", "coupled", "google", "deepmind", "draft"]
    assert [len(row) for row in rows] == [4, 5, 5, 5, 4] and rows[0][3] == "1.00"


def test_prompts_in_the_batch_format_of_openai(up, tmp_path):
    shared = {"model": "any", "max_tokens": 5, "seed": 1}
    bodies = [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}]}),
        ("/v1/responses", {"input": "hi"}),
        ("/v1/completions", {"prompt": "hi"}),
        ("/v1/completions", {"prompt": "hi", "n": 2}),
        ("/v1/embeddings", {"input": "hi"}),
    ]
    lines = [
        json.dumps({"custom_id": f"r{index}", "method": "POST", "url": url, "body": shared | body})
        for index, (url, body) in enumerate(bodies)
    ]
    (file := tmp_path / "batch.jsonl").write_text("\ufeff" + "\r\n\r\n".join(lines))
    result = run("generate", "--prompts", file, "--address", up.address)
    chat, response, raw, many, other = map(json.loads, result.stdout.splitlines())
    with Client(up.address) as client:
        assert raw["token_ids"] == client.generate("hi", max_tokens=5, seed=1).token_ids
    assert chat["token_ids"] == response["token_ids"] != raw["token_ids"]
    assert (many["custom_id"], many["error"]) == ("r3", "a line may ask for only one choice")
    assert other["error"].startswith("url must be one of")


def test_what_a_user_can_put_right_takes_one_line(tmp_path, up):
    port = up.address.split(":")[1]
    for arguments, message in [
        (["generate", "hi", "--target", tmp_path / "no-such-model"], "cannot load"),
        (["generate", "hi", "--temperature", -1], "temperature must be from 0"),
        (["generate", "hi", "--address", f"127.0.0.1:{free_port()}"], "is unavailable"),
        (["up", "--target", tmp_path, "--port", port], f"cannot listen on 127.0.0.1:{port}"),
        (["target", "--model", tmp_path, "--port", port], "Address already in use"),
        (
            ["orchestrator", "--targets", "nowhere", "--port", 0, "--http-port", 0],
            "'nowhere' is not HOST:PORT",
        ),
        (["draft", "--model", "lookup", "--host", "0.0.0.0"], "set --service-token"),
    ]:
        result = run(*arguments, environment={"SPECSERVE_LOG_LEVEL": "error"})
        (line,) = result.stderr.splitlines()
        assert (result.returncode, line.startswith("error: "), message in line) == (
            1,
            True,
            True,
        ), line


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_command(model, ending):
    with Processes() as processes:
        parent = psutil.Process(
            (process := processes.start("generate", "hi", "--target", model(), **PIPES)).pid
        )
        children = wait_for(lambda: len(parent.children()) == 3 and parent.children())
        process.send_signal(ending)
        _, errors = process.communicate()  # the children hold these pipes too
        assert "Traceback" not in errors
        wait_for(
            lambda: all(not c.is_running() or c.status() == psutil.STATUS_ZOMBIE for c in children),
            10,
        )


def test_sigterm_lets_a_stream_finish(model):
    with Processes() as processes:
        up = start_up(processes, "--target", model(), "--draft", "none", drafts=0)
        with Client(up.address) as client:
            stream = client.stream(token_ids=[5], ignore_eos=True)
            next(stream)
            up.process.terminate()
            assert list(stream)[-1].usage.total_tokens == 512
        assert up.process.communicate() == ("", "")
        assert up.process.returncode == 0


def test_a_target_by_itself_stops_quietly(model):
    with Processes() as processes:
        port = free_port()
        flags = ("--model", model(), "--port", port, "--log-level", "warning")
        target = processes.start("target", *flags, **PIPES)
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            v1.TargetStub(channel).Info(v1.ModelInfoRequest(), wait_for_ready=True, timeout=120)
        target.terminate()
        assert (*target.communicate(), target.returncode) == ("", "", 0)


def test_every_server_flag_has_a_variable():
    for name in ("up", "target", "draft", "orchestrator"):
        for option in main.specserve.commands[name].params:
            assert option.envvar == f"SPECSERVE_{option.name.upper()}"


def child(process, name):
    children = psutil.Process(process.pid).children()
    return next((c for c in children if c.cmdline()[-1:] == [name]), None)


@pytest.mark.long
def test_a_draft_that_dies_under_up_is_restarted_and_cuts_no_stream(model):
    with Processes() as processes:
        up = start_up(processes, "--target", model(max_position_embeddings=100_000))
        request = {"token_ids": [5], "ignore_eos": True, "seed": 1, "gamma": 2, "max_tokens": 3000}
        with Client(up.address) as client:
            stream = client.stream(**request)
            first, draft = next(stream), child(up.process, "draft")
            draft.kill()
            tokens = [token for part in (first, *stream) for token in part.token_ids]
            wait_for(lambda: child(up.process, "draft") or up.process.poll())
            assert up.process.poll() is None
            wait_for_replicas(up.address, targets=1, drafts=1)
            again = client.generate(**request)
        assert again.token_ids == tokens
        assert again.num_draft_tokens > 0


def test_cache_gb_is_for_both_models_together(up):
    slots = 0
    for name, stub in (("target", v1.TargetStub), ("draft", v1.DraftStub)):
        with grpc.insecure_channel(child(up.process, name).environ()["SPECSERVE_HOST"]) as channel:
            slots += stub(channel).Info(v1.ModelInfoRequest()).cache_tokens
    assert slots * 512 / 2**30 == pytest.approx(0.1, rel=0.01)


def test_a_start_shows_progress_and_then_where_to_connect(model, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}")
    flags = ["--served-model-name", "chat", "--max-model-len", 64, "--port", 0, "--http-port", 0]
    flags += ["--chat-template", tmp_path / "t.jinja"]
    with Processes() as processes:
        process, log = processes.start("up", "--target", model(), *flags, **PIPES), []
        while not log or log[-1]["message"] != "ready to serve":
            log.append(json.loads(process.stderr.readline()))
        with Client(log[-1]["grpc"]) as client:
            reply = client.generate(messages=[{"role": "user", "content": "the"}], ignore_eos=True)
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("chat", 1, 64)
    assert log[-1]["http"].startswith("http://127.0.0.1:")
    assert {entry["level"] for entry in log} == {"info"}
    assert not re.search("fail|error|refused", str(log), re.IGNORECASE)
    steps = [entry["message"].split()[0] for entry in log if entry["service"] == "target"]
    assert [step for step in steps if step != "compiling"][:3] == ["starting,", "loading", "loaded"]
