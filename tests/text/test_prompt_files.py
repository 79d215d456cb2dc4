import contextlib
import csv
import gzip
import io
import json
import random
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mcsd_jax.system.errors import InputError
from mcsd_jax.text.prompt_files import read_endings, read_prompts

MESSAGES = [{"role": "user", "content": "Hi"}]
SYSTEM, ANSWER = (
    {"role": "system", "content": "Be brief"},
    {"role": "assistant", "content": "Hello"},
)


def written(tmp_path, name, data):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return tmp_path / name


def read(tmp_path, name, data, **options):
    return [row.prompt for row in read_prompts(written(tmp_path, name, data), **options)]


def parquet(*rows):
    names = dict.fromkeys(name for row in rows for name in row)
    table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


def table(*rows):
    """A CSV file whose lists and objects are JSON."""
    cells = [
        [json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row.values()]
        for row in rows
    ]
    csv.writer(file := io.StringIO()).writerows([rows[0], *cells])
    return file.getvalue()


def json_lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def request(url="/v1/chat/completions", **body):
    return json_lines(
        {"custom_id": "1", "method": "POST", "url": url, "body": {"model": "any", **body}}
    )


def short(value):
    return value[:24] if isinstance(value, str) else ""


WRITERS = {"p.jsonl": json_lines, "p.csv": table, "p.parquet": parquet}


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
        (
            "maths.jsonl",
            '{"question": "Why?", "answer": "So."}\n\n{"Prompt": "def f():\\n"}\n',
            ["Why?", "def f():\n"],
        ),
        ("turns.jsonl", '{"turns": ["First", "Second"], "category": "chat"}', ["First"]),
        (
            "chat.jsonl",
            json.dumps({"messages": MESSAGES}) + "\n" + json.dumps(MESSAGES),
            [MESSAGES] * 2,
        ),
        ("code.jsonl.gz", gzip.compress(b'{"prompt": "One"}', mtime=0), ["One"]),
        ("table.csv", 'id,prompt\n1,"One, two\nthree"\n,\n2,Four\n', ["One, two\nthree", "Four"]),
        ("excel.CSV", "sep=;\nID; Prompt \n1;One, two\n;;\n", ["One, two"]),
        ("tabs.tsv", "prompt\tid\nOne; two\t1\n", ["One; two"]),
        ("quoted.tsv", 'id\tprompt\n1\t"Say ""Hi""\nagain"\n', ['Say "Hi"\nagain']),
        ("middle.tsv", 'id\tprompt\tnote\n1\t"One\ntwo"\tx\n', ["One\ntwo"]),
        ("column.tsv", "prompt\nOne, two\n", ["One, two"]),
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
        (
            "fenced.csv",
            '```csv\r\nprompt,id\r\n"Fix\n```\nx\n```",1\r\n```\r\n',
            ["Fix\n```\nx\n```"],
        ),
        ("fenced.jsonl", '\n```json\n"One"\n"Two"\n```', ["One", "Two"]),
        ("fenced.txt", "```\nOne\n```\n", ["One"]),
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
        ("joined.csv", "\ufeffid,prompt\n1,One\n\ufeffid,prompt\n2,Two\n", ["One", "Two"]),
        ("twice.jsonl", json.dumps([*MESSAGES, ANSWER, ANSWER]), [MESSAGES]),
        ("sharegpt.csv", table({"prompt": [{"from": "human", "value": "Hi"}]}), [MESSAGES]),
        (
            "seeds.csv",
            table({"instruction": "Add", "instances": [{"input": "1 1"}]}),
            ["Add\n\n1 1"],
        ),
        (
            "mixed.parquet",
            parquet({"messages": MESSAGES}, {"prompt": "Two", "blob": b"\xff"}),
            [MESSAGES, "Two"],
        ),
        ("padded.parquet", parquet({"messages": [*MESSAGES, ANSWER | {"name": "Bo"}]}), [MESSAGES]),
        ("word.txt", "Hi".encode("utf-16-le"), ["Hi"]),
        ("lines.txt", "One\n\n  \nTwo\u2028halves\n", ["One", "Two\u2028halves"]),
    ],
    ids=short,
)
def test_each_format_gives_its_prompts(tmp_path, name, data, expected):
    assert read(tmp_path, name, data) == expected


texts = st.text("abc é€\"',;\n{}", min_size=1).map(lambda text: f"a{text}")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    prompts=st.lists(texts, min_size=1, max_size=4),
    encoding=st.sampled_from(
        ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
    ),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    separator=st.sampled_from([",", ";", "\t", "|", None]),
)
def test_prompts_survive_however_the_file_was_saved(
    tmp_path, prompts, encoding, line_end, separator
):
    if separator is None:
        name, text = (
            "p.jsonl",
            "".join(
                json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in prompts
            ),
        )
    else:
        csv.writer(file := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(
            [("n", "PROMPT"), *enumerate(prompts)]
        )
        name, text = "p.csv", file.getvalue()
    named = {"encoding": encoding} if encoding == "cp1252" else {}
    assert read(tmp_path, name, text.replace("\n", line_end).encode(encoding), **named) == prompts


def test_a_template_names_any_column_and_leaves_braces_in_values_alone(tmp_path):
    data = json.dumps({"Question": "Is {choices} a set?", "choices": ["yes", "no"], "id": 1})
    assert read(tmp_path, "p.jsonl", data, template="{prompt}\n{choices} {x}") == [
        "Is {choices} a set?\nyes\nno {x}"
    ]
    assert read(tmp_path, "p.jsonl", data, template='{question} {choices} {"x": 1}')[0].endswith(
        'no {"x": 1}'
    )
    assert read(tmp_path, "p.csv", "id;article\n1;Long\n", template="Sum up: {article}") == [
        "Sum up: Long"
    ]
    assert read(
        tmp_path, "p.csv", "question,context\nWho?,Tale\n", template="{context}: {prompt}"
    ) == ["Tale: Who?"]


def test_latex_in_a_template_does_not_show_the_model_its_answer(tmp_path):
    data = json_lines({"question": "Why?", "answer": "So."})
    assert read(tmp_path, "p.jsonl", data, template=r"{prompt} Use \boxed{answer}") == [
        r"Why? Use \boxed{answer}"
    ]


@pytest.mark.parametrize(
    ("template", "rows", "cause"),
    [
        ("{qestion} {id}", [{"question": "Why?", "id": 1}], "line 1: the template names 'qestion'"),
        (
            "{prompt} {hint}",
            [{"prompt": "a", "hint": "b"}, {"prompt": "c"}],
            "line 2: the template names 'hint'",
        ),
        (
            "{prompt} {A} {B}",
            [{"prompt": "a", "A": "x", "B": "y", "C": "z"}],
            "would lack the row's C",
        ),
        ("{prompt} {id}", [{"messages": MESSAGES, "id": 1}], "cannot hold chat messages"),
    ],
)
def test_template_that_does_not_fit_a_row_is_refused(tmp_path, template, rows, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "p.jsonl", json_lines(*rows), template=template)


def test_a_system_turn_goes_to_those_that_have_none_and_an_answer_may_be_continued(tmp_path):
    data = (
        json.dumps({"prompt": "Hi", "system": "Be brief"}) + "\n" + json.dumps([*MESSAGES, ANSWER])
    )
    expected = [[SYSTEM, *MESSAGES], [{"role": "system", "content": "Ours"}, *MESSAGES, ANSWER]]
    assert read(tmp_path, "p.jsonl", data, system="Ours", keep_last_answer=True) == expected


@pytest.mark.parametrize(("text", "encoding"), [("Почему", "cp1251"), ("なぜ", "shift_jis")])
def test_any_encoding_can_be_named(tmp_path, text, encoding):
    assert read(tmp_path, "p.txt", text.encode(encoding), encoding=encoding) == [text]
    with pytest.raises(ValueError, match="no text encoding 'klingon'"):
        read(tmp_path, "p.txt", text, encoding="klingon")


def test_field_template_skip_and_limit(tmp_path):
    data = "source,prompt\na,x\nb,y\nc,z\n"
    assert read(
        tmp_path, "p.csv", data, field="Source", template="Q {0}: {prompt}", skip=1, limit=1
    ) == ["Q {0}: b"]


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
        (
            "p.jsonl",
            '{"messages": [{"role": "user", "content": " "}]}',
            "line 1: the last message is empty",
        ),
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
        (
            "p.csv",
            "question,A,B\nWhich?,x,y\n",
            "line 2: the prompt would lack the row's A, B.*--template",
        ),
        ("p.jsonl", '{"prompt": "Hi", "history": [["a", "b"]]}', "would lack the row's history"),
        (
            "p.csv",
            "question,option_a,option_b\nWhich?,x,y\n",
            "would lack the row's option_a, option_b",
        ),
        ("p.tsv", 'id\tprompt\tnote\n1\t"Hi\n2\tBye"\n', 'line 2: a " joins it to line 3'),
        ("p.tsv", 'prompt\n"Hi\nWhy?\nBye"\n', 'line 2: a " joins it to line 4'),
        ("p.csv", "turns\n['One' 'Two']\n", "line 2: turns must be a JSON list"),
        (
            "p.csv",
            table({"prompt": f"[{MESSAGES[0]}\n {ANSWER}]"}),
            "line 2: prompt must be a JSON list",
        ),
        ("p.csv", "id,title\n1,a\n", "name one with --field .*id,title"),
        ("p.parquet", parquet({"prompt": "Hi"})[:-9], "not a valid Parquet file"),
        ("p.xlsx", b"PK\0", "save the rows as CSV"),
        (
            "p.csv",
            "prompt,temperature\nWeather?,23.5\n",
            "line 2: temperature must be .* 0 to 2.*--no-row-settings",
        ),
        (
            "p.jsonl",
            '{"prompt": "Hi", "seed": "def f(): pass"}',
            "seed must be a whole number.*--no-row-settings",
        ),
        ("p.csv", "prompt;max_tokens\nHi;1.000\n", "max_tokens must be a whole number"),
        ("p.jsonl", '{"prompt": "Hi", "top_k": true}', "top_k must be a whole number"),
        (
            "p.jsonl",
            '{"prompt": "Hi", "max_tokens": 3, "max_new_tokens": 4}',
            "another column sets max_new_tokens",
        ),
        (
            "p.jsonl",
            '{"prompt": "Hi", "logit_bias": {"the": 1}}',
            "logit_bias must be a JSON object from token ids",
        ),
        (
            "p.jsonl",
            '{"prompt": "Hi", "tool_choice": "required"}',
            "tool_choice is 'required', which would not be",
        ),
        ("p.jsonl", request(messages=MESSAGES, n=2), "n is 2, which would not be followed"),
        (
            "p.jsonl",
            request(messages=MESSAGES, response_format={"type": "yaml"}),
            "response_format must be",
        ),
        ("p.jsonl", request(messages=MESSAGES, reasoning_effort="low"), "reasoning_effort is"),
        ("p.jsonl", request("/v1/embeddings", input="Hi"), "only requests for"),
        ("p.txt", b"caf\x81", "not valid .* at byte .*--encoding"),
        ("p.csv", 'messages\n"[{role: user}]"\n', "line 2: messages must be a JSON list"),
        ("p.jsonl.gz", gzip.compress(b'"a"' * 99, mtime=0)[:-9], "truncated"),
    ],
    ids=short,
)
def test_bad_file_names_the_place_and_cause(tmp_path, name, data, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, name, data)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ('"Hi" he said\n[urgent] Two\n', ['"Hi" he said', "[urgent] Two"]),
        ("[INST] One\n", ["[INST] One"]),
        ('"One"\n"Two"\n', ["One", "Two"]),
        ('[\n "One"\n]', ["One"]),
        ('{"id": 1, "prompt": "One"}\n', ["One"]),
        ("id;prompt\n1;One\n", ["One"]),
        (gzip.compress("One".encode("utf-16"), mtime=0), ["One"]),
        (parquet({"prompt": "One"}), ["One"]),
    ],
    ids=short,
)
def test_standard_input_may_hold_any_format(monkeypatch, data, expected):
    monkeypatch.setattr(
        sys,
        "stdin",
        io.TextIOWrapper(io.BytesIO(data if isinstance(data, bytes) else data.encode())),
    )
    rows = read_prompts("-")
    assert ([row.prompt for row in rows], rows[0].place.partition(",")[0]) == (
        expected,
        "standard input",
    )


def test_parquet_without_pyarrow_names_the_extra(tmp_path, monkeypatch):
    data = parquet({"prompt": "Hi"})
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match=r"mcsd-jax\[parquet\]"):
        read(tmp_path, "p.parquet", data)


SETTINGS = {
    "temperature": 0.7,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "seed": 2**60 + 1,
}
SETTINGS |= {
    "presence_penalty": -0.5,
    "frequency_penalty": 0.5,
    "min_new_tokens": 0,
    "stop": ["\n", "END"],
}
SETTINGS |= {"tools": [{"name": "add"}], "chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize("name", WRITERS)
def test_row_has_its_own_settings_and_an_empty_cell_sets_nothing(tmp_path, name):
    full = {"prompt": "Hi", "Max_Tokens": 64, "logit_bias": {"13": -5}, **SETTINGS}
    rows = read_prompts(
        written(tmp_path, name, WRITERS[name](full, dict.fromkeys(full) | {"prompt": "Bye"}))
    )
    expected = {"max_new_tokens": 64, "logit_bias": {13: -5.0}, **SETTINGS}
    assert [repr(row.settings) for row in rows] == [repr(expected), "{}"]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (
            "prompt;temperature;max_completion_tokens\nHi;0,7;64.0\n",
            {"temperature": 0.7, "max_new_tokens": 64},
        ),
        (
            "prompt,temperature,seed,top_k,stop\nHi,0,NA,-1,None\n",
            {"temperature": 0, "top_k": 0, "stop": ["None"]},
        ),
        ("prompt,stop\nHi,[END]\n", {"stop": ["[END]"]}),
    ],
)
def test_settings_are_read_as_spreadsheets_and_pandas_write_them(tmp_path, data, expected):
    assert read_prompts(written(tmp_path, "p.csv", data))[0].settings == expected


def test_column_that_is_only_data_sets_nothing(tmp_path):
    path = written(tmp_path, "p.csv", "prompt,temperature\nWeather?,23.5\n")
    [ignored], [in_prompt] = (
        read_prompts(path, row_settings=False),
        read_prompts(path, template="{prompt} {temperature}"),
    )
    assert (ignored.settings, ignored.columns) == ({}, {"temperature": "23.5"})
    assert (in_prompt.settings, in_prompt.prompt) == ({}, "Weather? 23.5")
    with pytest.raises(InputError, match="would lack the row's tools"):
        read(
            tmp_path,
            "p.jsonl",
            json_lines({"prompt": "Hi", "tools": [{"name": "add"}]}),
            row_settings=False,
        )


def test_batch_file_gives_each_request_its_settings(tmp_path):
    data = request(messages=MESSAGES, max_tokens=9, n=1, user="me", stop="x") + request(
        "/v1/completions", prompt="Once"
    )
    assert [
        (row.prompt, row.settings) for row in read_prompts(written(tmp_path, "p.jsonl", data))
    ] == [
        (MESSAGES, {"max_new_tokens": 9, "stop": ["x"]}),
        ("Once", {"chat": False}),
    ]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"prompt": "Two and", "completion": " two"}, {}, ("Two and", [" two"])),
        ({"context": "A list:", "continuation": "[1] a"}, {}, ("A list:", ["[1] a"])),
        ({"ctx": "He", "endings": [" ran", " sat"]}, {}, ("He", [" ran", " sat"])),
        (
            {"question": "Is it?", "choices": ["y", "n"]},
            {"template": "{prompt} {choices}"},
            ("Is it? y\nn", ["y", "n"]),
        ),
        ({"question": "Is it?", "choices": {"text": ["y"], "label": ["A"]}}, {}, ("Is it?", ["y"])),
        ({"input_ids": [1, 2], "endings": [[3], [4, 5]]}, {}, ([1, 2], [[3], [4, 5]])),
        ({"input_ids": [1, 2], "ending": [3, 4]}, {}, ([1, 2], [[3, 4]])),
        ({"question": "Why?", "Answer": "So."}, {"ending_field": "answer"}, ("Why?", ["So."])),
        (
            {"question": "Why?", "tries": ["a", "b"]},
            {"ending_field": "tries"},
            ("Why?", ["a", "b"]),
        ),
        (
            {"messages": [*MESSAGES, ANSWER]},
            {"system": "Be brief"},
            ([SYSTEM, *MESSAGES], ["Hello"]),
        ),
        ({"prompt": MESSAGES, "completion": [ANSWER]}, {}, (MESSAGES, ["Hello"])),
    ],
)
def test_endings_are_read_with_their_context(tmp_path, name, row, options, expected):
    [(context, endings)] = read_endings(written(tmp_path, name, WRITERS[name](row)), **options)
    assert (context.prompt, endings) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Hi"}, "line 1: there is no ending .*--ending-field"),
        ({"prompt": "Hi", "choices": [1, 2]}, "each ending in choices must be text"),
        ({"prompt": "Hi", "endings": ["a", ""]}, "not empty"),
        (
            {"messages": [*MESSAGES, ANSWER | {"tool_calls": [{"name": "add"}]}]},
            "each ending in the last turn",
        ),
    ],
)
def test_row_without_a_clear_ending_is_refused(tmp_path, row, cause):
    with pytest.raises(InputError, match=cause):
        read_endings(written(tmp_path, "p.jsonl", json_lines(row)))


@pytest.mark.parametrize("name", WRITERS)
def test_hostile_text_is_read_back_exactly_and_a_damaged_file_never_crashes(tmp_path, name):
    draw = random.Random(0)
    pieces = [*"ab é漢😀,;|\t\n\"'\\[]{}#=", "prompt", "sep=", "null", "\u2028"]
    for _ in range(150):
        texts = ["x" + "".join(draw.choices(pieces, k=draw.randrange(8))) for _ in range(9)]
        rows = [
            {"prompt": texts[i], "ending": texts[i + 3], "stop": texts[i + 6], "seed": i}
            for i in range(3)
        ]
        path = written(tmp_path, name, WRITERS[name](*rows))
        assert [(row.prompt, endings, row.settings) for row, endings in read_endings(path)] == [
            (row["prompt"], [row["ending"]], {"stop": [row["stop"]], "seed": row["seed"]})
            for row in rows
        ]
        data, at = path.read_bytes(), draw.randrange(path.stat().st_size)
        path.write_bytes(
            data[:at]
            + draw.choice([b"", b'"', b"\n", b"\xff", b"\0", b"["])
            + data[at + draw.randrange(3) :]
        )
        with contextlib.suppress(InputError):
            assert all(row.prompt and endings for row, endings in read_endings(path))


json_values = st.recursive(
    st.sampled_from(
        [
            None,
            True,
            0,
            -1,
            1.5,
            10**400,
            float("inf"),
            "",
            "a",
            "[",
            "[1]",
            "user",
            "assistant",
            MESSAGES,
        ]
    ),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["role", "content", "from", "value", "input", "text", "1"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=4,
)
COLUMNS = [
    "messages",
    "conversations",
    "prompt",
    "instruction",
    "instances",
    "turns",
    "system",
    "body",
    "custom_id",
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    row=st.dictionaries(
        st.sampled_from([*COLUMNS, "choices", "ending", "logit_bias", *SETTINGS]),
        json_values,
        max_size=3,
    ),
    name=st.sampled_from(["p.jsonl", "p.csv"]),
    reader=st.sampled_from(
        [read_prompts, lambda path: [row.context for row in read_endings(path)]]
    ),
)
def test_any_value_in_any_column_gives_a_prompt_or_a_clear_error(tmp_path, row, name, reader):
    with contextlib.suppress(InputError):
        [found] = reader(written(tmp_path, name, WRITERS[name]({"text": "Hi", **row})))
        assert isinstance(found.prompt, str | list) and found.prompt
