import csv
import gzip
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mcsd_jax.text.prompt_files import read_prompts

MESSAGES = [{"role": "user", "content": "Hi"}]
SYSTEM, ANSWER = {"role": "system", "content": "Be brief"}, {"role": "assistant", "content": "Hello"}


def read(tmp_path, name, data, **options):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [row.prompt for row in read_prompts(tmp_path / name, **options)]


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("list.json", '["One", "Two"]', ["One", "Two"]),
        (
            "alpaca.json",
            '[{"instruction": "Add", "input": "1 1", "output": "2"}, {"instruction": "Go", "input": ""}]',
            ["Add\n\n1 1", "Go"],
        ),
        ("input.jsonl", '{"instruction": "", "input": "1 1"}', ["1 1"]),
        ("seeds.jsonl", '{"instruction": "Add", "instances": [{"input": "1 1"}]}', ["Add\n\n1 1"]),
        ("maths.jsonl", '{"question": "Why?", "answer": "So."}\n\n{"Prompt": "def f():\\n"}\n', ["Why?", "def f():\n"]),
        ("turns.jsonl", '{"turns": ["First", "Second"], "category": "chat"}', ["First"]),
        ("chat.jsonl", json.dumps({"messages": MESSAGES}) + "\n" + json.dumps(MESSAGES), [MESSAGES] * 2),
        ("code.jsonl.gz", gzip.compress(b'{"prompt": "One"}', mtime=0), ["One"]),
        ("table.csv", 'id,prompt\n1,"One, two\nthree"\n,\n2,Four\n', ["One, two\nthree", "Four"]),
        ("excel.CSV", "sep=;\nID; Prompt \n1;One, two\n;;\n", ["One, two"]),
        ("tabs.tsv", "prompt\tid\nOne; two\t1\n", ["One; two"]),
        ("quoted.tsv", 'id\tprompt\n1\t"Say ""Hi""\nagain"\n', ['Say "Hi"\nagain']),
        ("bare.tsv", 'id\tprompt\n1\t"Hi" he said\n2\t"Bye"\n', ['"Hi" he said', '"Bye"']),
        ("spaced.csv", 'id, prompt\n1, "One, two"\n2, Three\n', ["One, two", "Three"]),
        ("column.csv", "prompt\nOne; two\n", ["One; two"]),
        ("dolly.jsonl", '{"instruction": "Sum up", "context": "A tale"}', ["Sum up\n\nA tale"]),
        ("squad.csv", "context,question\nA tale,Who?\n", ["Who?\n\nA tale"]),
        (
            "chats.csv",
            'messages\n"[{""role"": ""user"", ""content"": ""Hi""}]"\n[urgent] Hi',
            [MESSAGES, "[urgent] Hi"],
        ),
        ("pandas.csv", f',prompt\n0,"{MESSAGES}"\n1,"[1, 2]"', [MESSAGES, "[1, 2]"]),
        ("ids.jsonl", '[1, 2]\n{"input_ids": [3]}', [[1, 2], [3]]),
        ("indented.json", '{\n "prompt": "One"\n}\n{\n "prompt": "Two"\n}', ["One", "Two"]),
        ("titled.csv", "My prompts\n\nid;prompt\n1;Hi\n", ["Hi"]),
        ("system.jsonl", '{"prompt": "Hi", "system": "Be brief"}', [[SYSTEM, *MESSAGES]]),
        ("answered.jsonl", json.dumps({"messages": [*MESSAGES, ANSWER]}), [MESSAGES]),
        (
            "sharegpt.json",
            '[{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]}]',
            [MESSAGES],
        ),
        ("batch.jsonl", json.dumps({"custom_id": "1", "body": {"messages": MESSAGES}}), [MESSAGES]),
        ("joined.jsonl", '\ufeff"One"\n\ufeff"Two"\n', ["One", "Two"]),
        ("joined.txt", "\ufeffOne\n\ufeffTwo\n", ["One", "Two"]),
        ("word.txt", "Hi".encode("utf-16-le"), ["Hi"]),
        ("lines.txt", "One\n\n  \nTwo\u2028halves\n", ["One", "Two\u2028halves"]),
    ],
)
def test_each_format_gives_its_prompts(tmp_path, name, data, expected):
    assert read(tmp_path, name, data) == expected


texts = st.text("abc é€\"',;\n{}", min_size=1).map(lambda text: f"a{text}")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    prompts=st.lists(texts, min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    separator=st.sampled_from([",", ";", "\t", "|", None]),
)
def test_prompts_survive_however_the_file_was_saved(tmp_path, prompts, encoding, line_end, separator):
    if separator is None:
        name, text = "p.jsonl", "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in prompts)
    else:
        csv.writer(table := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(
            [("n", "PROMPT"), *enumerate(prompts)]
        )
        name, text = "p.csv", table.getvalue()
    named = {"encoding": encoding} if encoding == "cp1252" else {}
    assert read(tmp_path, name, text.replace("\n", line_end).encode(encoding), **named) == prompts


def test_a_template_names_any_column_and_leaves_braces_in_values_alone(tmp_path):
    data = json.dumps({"Question": "Is {choices} a set?", "choices": ["yes", "no"], "id": 1})
    assert read(tmp_path, "p.jsonl", data, template="{question}\n{choices} {x}") == ["Is {choices} a set?\nyes\nno {x}"]
    assert read(tmp_path, "p.csv", "id;article\n1;Long\n", template="Sum up: {article}") == ["Sum up: Long"]
    assert read(tmp_path, "p.csv", "question,context\nWho?,Tale\n", template="{context}: {prompt}") == ["Tale: Who?"]


def test_a_system_turn_goes_to_those_that_have_none_and_an_answer_may_be_continued(tmp_path):
    data = json.dumps({"prompt": "Hi", "system": "Be brief"}) + "\n" + json.dumps([*MESSAGES, ANSWER])
    expected = [[SYSTEM, *MESSAGES], [{"role": "system", "content": "Ours"}, *MESSAGES, ANSWER]]
    assert read(tmp_path, "p.jsonl", data, system="Ours", keep_last_answer=True) == expected


@pytest.mark.parametrize(("text", "encoding"), [("Почему", "cp1251"), ("なぜ", "shift_jis")])
def test_any_encoding_can_be_named(tmp_path, text, encoding):
    assert read(tmp_path, "p.txt", text.encode(encoding), encoding=encoding) == [text]
    with pytest.raises(ValueError, match="no text encoding 'klingon'"):
        read(tmp_path, "p.txt", text, encoding="klingon")


def test_field_template_skip_and_limit(tmp_path):
    data = "source,prompt\na,x\nb,y\nc,z\n"
    assert read(tmp_path, "p.csv", data, field="Source", template="Q {0}: {prompt}", skip=1, limit=1) == ["Q {0}: b"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: not valid JSON"),
        ("p.json", '[\n"a",\nb]', "line 3: not valid JSON"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": " "}', "line 2: the prompt is empty"),
        (
            "p.json",
            '[\n {"prompt":\n  "a"},\n "b", {"prompt": ""}\n]',
            "item 3 of the list at line 1: the prompt is empty",
        ),
        ("p.jsonl", '{"instruction": " ", "input": ""}', "line 1: the prompt is empty"),
        ("p.jsonl", '{"messages": [{"role": "user", "content": " "}]}', "line 1: the last message is empty"),
        ("p.tsv", 'id\tprompt\n1\t"never closed\n', "not valid CSV"),
        ("p.jsonl", '{"prompt": 3}', "line 1: expected text"),
        ("p.jsonl", '{"title": "a"}', r"\['title'\]; name one with --field"),
        ("p.csv", "id,prompt\n1,a\n2,b,c\n", "line 3: more cells"),
        ("p.csv", 'prompt\n"never closed\n', "not valid CSV"),
        ("p.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("p.txt", "\n\n", "no prompts"),
        ("p.txt", "Почему".encode("cp1251"), "--encoding"),
        ("p.txt", "为什么天空是蓝色的".encode("gbk"), "--encoding"),
        ("p.txt", "é".encode() + b"\xff", "--encoding"),
        ("p.tsv", 'id\tprompt\n1\t"Hi\n2\tBye"\n', 'line 2: a " joins it to line 3'),
        ("p.csv", "Why?\ntext\nHow?\n", "rows above it"),
        ("p.csv", "question,A,B\nWhich?,x,y\n", "line 2: the prompt would lack the row's A, B.*--template"),
        ("p.jsonl", '{"prompt": "Hi", "history": [["a", "b"]]}', "would lack the row's history"),
        ("p.txt", b"caf\x81", "not valid .* at byte .*--encoding"),
        ("p.csv", 'messages\n"[{role: user}]"\n', "line 2: messages must be a JSON list"),
        ("p.jsonl.gz", gzip.compress(b'"a"' * 99, mtime=0)[:-9], "truncated"),
    ],
)
def test_bad_file_names_the_place_and_cause(tmp_path, name, data, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, name, data)
