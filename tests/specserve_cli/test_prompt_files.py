"""Files of prompts, as people save them."""

import json

import pytest

from specserve.errors import InvalidRequest
from specserve.options import build_request
from specserve_cli.prompts import read_prompts

RECORDS = [
    {"id": 1, "prompt": 'naïve, "quoted";\nand long', "max_tokens": 5},
    {"id": "007", "prompt": "42", "ignore_eos": True},
]
TABLE = (
    'id,Prompt,Max tokens,ignore_eos\n1,"naïve, ""quoted"";\nand long",5.0,\n\n007,42,,TRUE\n,,,\n'
)


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.replace("\n", "\r\n").encode("utf-8-sig"))
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("p.csv", TABLE, [2, 5]),
        ("p.txt", TABLE, [2, 5]),
        ("p.csv", "My prompts\n\n" + TABLE.replace(",", ";").replace("naïve;", "naïve,"), [4, 7]),
        ("p.tsv", TABLE.replace(",", "\t").replace("naïve\t", "naïve,"), [2, 5]),
        ("p.txt", json.dumps(RECORDS, indent=2), [2, 7]),
        ("p.json", json.dumps(RECORDS), [1, 1]),
        ("p.txt", "\n".join(json.dumps(record, indent=2) for record in RECORDS), [1, 6]),
    ],
)
def test_every_layout_gives_the_same_records(tmp_path, name, content, lines):
    prompts = read(tmp_path, name, content)
    assert [prompt.labels | prompt.options for prompt in prompts] == RECORDS
    assert [prompt.line for prompt in prompts] == lines


def test_a_column_of_the_users_own_is_kept(tmp_path):
    (prompt,) = read(tmp_path, "p.csv", "Prompt,Expected answer\nWhy?,Because")
    assert (prompt.options, prompt.labels) == (
        {"prompt": "Why?"},
        {"columns": {"expected_answer": "Because"}},
    )


def test_lines_that_only_resemble_records_are_text(tmp_path):
    lines = ["[1] Fix the title, prompt, and text", "prompt", '"quoted"', "a,b", "prompt, or late"]
    prompts = read(tmp_path, "p.txt", "\n".join(lines))
    assert [prompt.options["prompt"] for prompt in prompts] == lines


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "Why?\nHow?", "needs a header with a column named prompt"),
        ("p.csv", "prompt,max_token\na,5", "the column max_token is not an option"),
        ("p.csv", 'prompt\n"a\nb', "the quotes of the row at line 2 are broken"),
        ("p.txt", "prompt\nWhy?", "its first line may be a header"),
        ("p.txt", json.dumps(RECORDS, indent=2)[:-9], "it is not valid JSON"),
    ],
)
def test_an_ambiguous_or_broken_file_gets_a_message(tmp_path, name, content, message):
    with pytest.raises(InvalidRequest, match=message):
        read(tmp_path, name, content)


def test_no_field_of_a_record_is_lost(tmp_path):
    records = [
        {"turns": ["a", "b"], "max_tokens": 3, "reference": ["c"], "seed": None},
        {"id": "x", "prompt": "a", "colour": 1},
        {"id": "y", "turns": []},
    ]
    good, *bad = read(tmp_path, "p.jsonl", "\n".join(map(json.dumps, records)))
    assert good.request({"seed": 4}, as_chat=False) == {"prompt": "a", "max_tokens": 3, "seed": 4}
    assert [(prompt.labels["id"], bool(prompt.error)) for prompt in bad] == [
        ("x", True),
        ("y", True),
    ]


@pytest.mark.parametrize("name", ["p.txt", "p.jsonl"])
def test_files_as_people_save_them(tmp_path, name):
    texts, file = ["naïve café", "日本語\u2028のテキスト", "{braces} מילים"], tmp_path / name
    lines = (
        [json.dumps({"prompt": text}, ensure_ascii=False) for text in texts]
        if "json" in name
        else texts
    )
    for content in (
        "\n".join(lines),
        "\ufeff" + "\r\n\r\n".join(lines) + "\r\n \r\n",
        "\r".join(lines),
    ):
        file.write_bytes(content.encode())
        assert [prompt.options for prompt in read_prompts(file)] == [
            {"prompt": text} for text in texts
        ]
    file.write_bytes(lines[0].encode("cp1252"))
    assert "save the file as UTF-8" in read_prompts(file)[0].error
    file.write_bytes(lines[0].encode("utf-16"))
    with pytest.raises(InvalidRequest, match="save the file as UTF-8"):
        read_prompts(file)


def test_what_exports_do_to_a_file_of_records(tmp_path):
    file = tmp_path / "p.json"
    file.write_text('{"prompt": "a", "max_tokens": 30.0, "top_p": 1.0, "min_p": 0.5}')
    request = build_request(**read_prompts(file)[0].options)
    assert (request.max_tokens, request.sampling.top_p, request.sampling.min_p) == (30, 1, 0.5)
