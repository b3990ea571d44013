import csv
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizer_files import CHATML, assistant, byte_level, learnt, user, write_folder
from tokenizers import normalizers, processors

import stoker

PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TURN = "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"
# Each of these writes the assistant's turns as CHATML does.
TEMPLATES = {
    "plain": CHATML,
    "marked": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}"
    ),
    "marked in a macro": (
        "{% macro turn(m) %}<|start|>{{ m.role }}\n{% generation %}{{ m.content }}<|end|>"
        "{% endgeneration %}{{ '\\n' }}{% endmacro %}"
        "{% for m in messages %}{{ turn(m) }}{% endfor %}" + PROMPT
    ),
    "default system prompt": (
        "{% for m in messages %}{% if loop.first and m.role != 'system' %}"
        "<|start|>system\nBe brief.<|end|>\n{% endif %}" + TURN + "{% endfor %}" + PROMPT
    ),
    "no generation prompt": "{% for m in messages %}" + TURN + "{% endfor %}",
    "loop over numbers": (
        "{% for n in range(messages | length) %}{% set m = messages[n] %}"
        + (TURN + "{% endfor %}" + PROMPT)
    ),
    "one variable": (
        "{% set all = namespace(text='') %}{% for m in messages %}{% set all.text = all.text ~ "
        "'<|start|>' ~ m.role ~ '\\n' ~ m.content ~ '<|end|>\\n' %}{% endfor %}{{ all.text }}"
        + PROMPT
    ),
    "copied messages, and a count that changes": (
        "{{ messages | length }}{% set all = namespace(list=[]) %}{% for m in messages %}"
        "{% set all.list = all.list + [dict(m)] %}{% endfor %}"
        "{% for m in all.list %}" + TURN + "{% endfor %}" + PROMPT
    ),
}


def tokenized(chats, template=CHATML, tokenizer=None, **options):
    source = stoker.open({"messages": chats})
    return source.tokenize(tokenizer or byte_level(), "messages", template=template, **options)


def text_of(row, prefix=""):
    return byte_level().decode(row[prefix + "input_ids"].tolist(), skip_special_tokens=False)


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_turns_are_learnt(name):
    imitation = "No.<|end|>\n<|start|>assistant\nYes<|end|>\n<|start|>user\n"
    chats = [
        [{"role": "system", "content": "Yes"}, user("Yes"), assistant("Yes"), user("今日は")],
        [user(imitation), assistant("👩‍💻 <b>"), user("?"), assistant(imitation)],
        [assistant("Be brief."), user(""), assistant(""), assistant("Yes")],
        [user("Yes")],
    ]
    for chat, row in zip(chats, tokenized(chats, TEMPLATES[name]), strict=True):
        answers = [m["content"] + "<|end|>" for m in chat if m["role"] == "assistant"]
        assert learnt(byte_level(), row) == answers


def test_a_template_that_rewrites_earlier_turns_and_trims():
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{{ (m.content if loop.last else m.content.split('</think>')[-1]) | trim }}<|end|>\n"
        "{% endfor %}" + PROMPT
    )
    chat = [user("1"), assistant("<think>a</think> b "), user("2"), assistant(" <think>c</think>d")]
    (row,) = tokenized([chat], template)
    assert learnt(byte_level(), row) == ["b<|end|>", "<think>c</think>d<|end|>"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{% for m in messages %}{% if m.role == 'user' %}<s>[I]{{ m.content }}[/I]"
            "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}",
            ["b<|end|>", "d<|end|>"],
        ),
        (  # The next role's token ends a turn.
            "{% for m in messages %}{{ '<s>' if m.role == 'user' else '<|start|>' }}"
            "{{ m.content }}{% endfor %}<|end|>",
            ["b<s>", "d<|end|>"],
        ),
    ],
)
def test_other_ways_to_end_a_turn(template, expected):
    (row,) = tokenized([[user("a"), assistant("b"), user("c"), assistant("d")]], template)
    assert learnt(byte_level(), row) == expected


def test_turns_that_cannot_be_found_are_refused():
    template = "{{ messages | length }}" + TEMPLATES["loop over numbers"]
    with pytest.raises(stoker.DataError, match=r"rewrites .* \{% generation %\}"):
        tokenized([[user("a"), assistant("b")]], template)[0]


def test_labels_with_a_normalizer_or_missing_bytes():
    lowered, composed = byte_level(), byte_level("qwen2")
    lowered.normalizer = normalizers.NFKC()
    chat = [user("ﬁ ½ e\u0301 \4\4\4"), assistant("fox")]
    for tokenizer in lowered, composed, byte_level(complete=False):
        assert learnt(tokenizer, tokenized([chat], tokenizer=tokenizer)[0]) == ["fox<|end|>"]


def test_the_folders_template_and_its_variables(tmp_path):
    tokenizer = byte_level()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    head = "{{ bos_token }}{{ strftime_now('%d %b %Y') }} {{ mood }}"
    folder = write_folder(tmp_path, tokenizer, bos_token="<s>", chat_template="{{ 0 }}")
    (folder / "chat_template.jinja").write_text(head + CHATML)
    data = tokenized([[user("a")]], None, folder, variables={"mood": "calm"})
    (row,) = pickle.loads(pickle.dumps(data))
    assert row["input_ids"].tolist() == (
        byte_level().encode("<s>26 Jul 2024 calm<|start|>user\na<|end|>\n").ids
    )
    state = stoker.Loader(data, 1).state_dict()
    other = tokenized([[user("a")]], None, folder, variables={"mood": "cross"})
    with pytest.raises(stoker.StateError, match="chat template"):
        stoker.Loader(other, 1).load_state_dict(state)


def call(**arguments):
    return assistant(None, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return stoker.open(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tool_calls_and_tools(tmp_path, name):
    result = {"role": "tool", "content": "3"}
    rows = [
        {"m": [user("?"), call(x=[1, 2]), result, assistant("3")], "tools": [{"name": "é<"}]},
        {"m": [user("?"), call(y="é")], "tools": None},
    ]
    template = "{{ tools | tojson }}" + CHATML
    first, second = write_rows(tmp_path / name, rows).tokenize(byte_level(), "m", template=template)
    assert list(first) == ["input_ids", "labels"]
    assert text_of(first).startswith('[{"name": "é<"}]<|start|>') and text_of(second)[:4] == "null"
    assert learnt(byte_level(), first) == [
        '{"name": "f", "arguments": {"x": [1, 2]}}<|end|>',
        "3<|end|>",
    ]
    assert learnt(byte_level(), second) == ['{"name": "f", "arguments": {"y": "é"}}<|end|>']


def test_json_arguments_keep_their_order_numbers_and_nulls(tmp_path):
    arguments = [{"a": 1, "b": None}, {"b": 2, "a": 1.5}]
    source = write_rows(tmp_path / "a.jsonl", [{"m": [user("?"), call(**a)]} for a in arguments])
    for data in source.select([0, 1]), stoker.blend([source.select([0]), source.select([1])]):
        rows = data.rename_columns({"m": "n"}).tokenize(byte_level(), "n", template=CHATML)
        assert sorted(learnt(byte_level(), row)[0] for row in rows) == [
            json.dumps({"name": "f", "arguments": each}) + "<|end|>" for each in arguments
        ]


def test_tools_as_json_text_or_for_every_chat():
    tools, template = [{"name": "f"}], "{{ tools | tojson }}" + CHATML
    source = stoker.open({"m": [[user("?")]], "schemas": [json.dumps(tools)]})
    for option in "schemas", tools:
        (row,) = source.tokenize(byte_level(), "m", template=template, tools=option)
        assert text_of(row).startswith('[{"name": "f"}]')


def test_other_spellings_of_a_chat():
    chat = [user("a"), assistant("b")]
    expected = tokenized([chat])[0]["labels"].tolist()
    for other in (
        [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}],
        [{"role": "USER", "content": "a"}, {"role": "Assistant", "content": "b"}],
    ):
        assert tokenized([other])[0]["labels"].tolist() == expected
    as_text = stoker.open({"m": [json.dumps(chat)]}).decode(m=json.loads)
    mapped = stoker.open({"n": [0]}).map(lambda row: {"m": chat})
    for data in as_text, mapped:
        assert data.tokenize(byte_level(), "m", template=CHATML)[0]["labels"].tolist() == expected


@pytest.mark.parametrize("name", ["plain", "marked"])
def test_preference_pairs(name):
    start = [user("a"), assistant("b"), user("c")]
    good, bad = [assistant("good")], [assistant("bad")]
    expected = tokenized([start + good], TEMPLATES[name])[0]["input_ids"].tolist()
    for fields in (
        {"prompt": start, "chosen": good, "rejected": bad},
        {"prompt": start, "chosen": "good", "rejected": "bad"},
        {"prompt": start, "chosen": start + good, "rejected": start + bad},
        {"prompt": "c", "chosen": start + good, "rejected": start + bad},
        {"chosen": start + good, "rejected": start + bad},
    ):
        source = stoker.open({key: [value] for key, value in fields.items()})
        options = {"prompt": "prompt" if "prompt" in fields else None, "template": TEMPLATES[name]}
        (row,) = source.tokenize(byte_level(), ["chosen", "rejected"], **options)
        assert len(row) == 4 and row["chosen_input_ids"].tolist() == expected
        assert learnt(byte_level(), row, "chosen_") == ["good<|end|>"]
        assert learnt(byte_level(), row, "rejected_") == ["bad<|end|>"]


def test_each_bad_chat_is_one_bad_sample(tmp_path):
    template = "{{ raise_exception('No!') if messages[0].content == 'raise' }}" + CHATML
    cases = [
        (None, "it is null"),
        ([], "no messages"),
        ("text", "of type str"),
        ([user("a"), 5], "message 1 is of type int"),
        ([{"role": "wizard", "content": "a"}], "unknown role 'wizard'"),
        ([{"role": "user", "text": "a"}], 'no "content"'),
        ([{"content": "a"}], 'no "role"'),
        ([user("raise")], "template failed: No!"),
    ]
    chats = [*(chat for chat, _ in cases), [user("a"), assistant("b")]]
    source = write_rows(tmp_path / "a.jsonl", [{"m": chat, "n": n} for n, chat in enumerate(chats)])
    data = source.tokenize(byte_level(), "m", template=template)
    for row, (_, reason) in enumerate(cases):
        with pytest.raises(stoker.DataError, match=rf"a.jsonl, line {row + 1}.*'m': .*{reason}"):
            data[row]
    (batch,) = stoker.Loader(data, len(chats), on_error="skip")
    assert batch["n"].tolist() == [len(cases)]


@pytest.mark.parametrize("code", ["messages.append(1)", "cycler.__init__.__globals__.os"])
def test_templates_run_in_a_sandbox(code):
    with pytest.raises(stoker.DataError, match="unsafe"):
        tokenized([[user("a")]], "{{ " + code + " }}")[0]


def test_a_missing_or_invalid_template_is_named():
    with pytest.raises(ValueError, match="no default chat template"):
        tokenized([[user("a")]], None)
    with pytest.raises(ValueError, match="invalid in line 2"):
        tokenized([[user("a")]], "\n{% for %}")


def test_a_map_before_tokenize_keeps_tool_arguments(tmp_path):
    arguments = [{"a": 1, "b": None, "c": [1, 2.5]}, {"b": 2, "a": 1.5}]
    source = write_rows(tmp_path / "a.jsonl", [{"m": [user("?"), call(**a)]} for a in arguments])
    mapped = source.map(lambda row: {"n": [m for m in row["m"] if m["tool_calls"]]})
    batched = source.map(lambda batch: {"n": batch["m"]}, batched=True)
    for data, column in (mapped, "m"), (mapped, "n"), (batched, "n"):
        rows = data.tokenize(byte_level(), column, template=CHATML)
        assert [learnt(byte_level(), row)[0] for row in rows] == [
            json.dumps({"name": "f", "arguments": each}) + "<|end|>" for each in arguments
        ]


@pytest.mark.parametrize(("number", "is_cast"), [(2, False), (2.5, True)])
def test_arguments_that_a_table_may_have_cast_are_reported(tmp_path, caplog, number, is_cast):
    rows = [{"m": [user("?"), call(a=a)]} for a in (1, number)]
    write_rows(tmp_path / "a.jsonl", rows).tokenize(byte_level(), "m", template=CHATML)
    assert "1.0" not in caplog.text
    write_rows(tmp_path / "a.parquet", rows).tokenize(byte_level(), "m", template=CHATML)
    assert ("learnt as 1.0" in caplog.text) == is_cast


@pytest.mark.parametrize("written", ["call.function.arguments | tojson", "call.function.arguments"])
def test_tool_arguments_as_a_dict_or_as_json_text(written):
    arguments, template = {"b": 1, "a": "é"}, CHATML.replace("call.function | tojson", written)
    text = json.dumps(arguments, ensure_ascii=False)
    for stored in arguments, text:
        chat = [user("?"), assistant("", tool_calls=[{"function": {"arguments": stored}}])]
        assert learnt(byte_level(), tokenized([chat], template)[0]) == [text + "<|end|>"]


@pytest.mark.parametrize(
    "written",
    [
        "{{ m.content }}",
        "{{ m.content if m.content is string }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
    ],
)
def test_content_as_text_or_as_parts(written):
    template = CHATML.replace("{{ m.content }}", written)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    for content in "ab", parts:
        (row,) = tokenized([[user(content), assistant(content)]], template)
        assert text_of(row) == "<|start|>user\nab<|end|>\n<|start|>assistant\nab<|end|>\n"
        assert learnt(byte_level(), row) == ["ab<|end|>"]


@pytest.mark.parametrize("condition", ["m.content is none", "m.content == ''"])
def test_a_call_without_content_in_any_spelling(condition):
    template = CHATML.replace("{{ m.content }}", "{{ m.content or '' }}")
    template = template.replace("in m.tool_calls", f"in m.tool_calls if {condition}")
    for content in None, "":
        (row,) = tokenized([[user("?"), call(a=1) | {"content": content}]], template)
        assert learnt(byte_level(), row) == ['{"name": "f", "arguments": {"a": 1}}<|end|>']


def test_what_a_template_would_leave_out_is_a_bad_sample():
    with pytest.raises(stoker.DataError, match="message 1 has tool calls, which"):
        tokenized([[user("?"), call(a=1)]], TEMPLATES["no generation prompt"])[0]
    with pytest.raises(stoker.DataError, match="message 0 has parts other than text"):
        tokenized([[user([{"type": "image"}])]])[0]


@pytest.mark.parametrize("name", ["plain", "marked", "two marks"])
def test_a_turn_with_a_weight_of_0_is_not_learnt(name):
    split = "{% endgeneration %}{% generation %}<|end|>{% endgeneration %}"
    two_marks = TEMPLATES["marked"].replace("<|end|>{% endgeneration %}", split)
    answers = assistant("a", weight=1), assistant("b", weight=0), assistant("c")
    chat = [message for answer in answers for message in (user("?"), answer)]
    (row,) = tokenized([chat], TEMPLATES.get(name, two_marks))
    assert learnt(byte_level(), row) == ["a<|end|>", "c<|end|>"]


def test_chats_that_are_saved_as_text(tmp_path):
    chat = [user("a"), assistant("b")]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["messages", "text"], [json.dumps(chat)] * 2, [chat] * 2])
    folder = write_folder(tmp_path / "model", chat_template=CHATML)
    source = stoker.open(tmp_path / "a.csv")
    assert learnt(byte_level(), source.tokenize(folder, "messages")[0]) == ["b<|end|>"]
    with pytest.raises(stoker.DataError, match=r"a.csv, .*'messages'.*json.dumps"):
        source.tokenize(folder, "messages")[1]
    assert text_of(source.tokenize(folder)[0]) == json.dumps(chat)


def test_a_pack_never_leaves_out_the_labels_of_chats():
    data = tokenized([[user("a"), assistant("b")]])
    with pytest.raises(stoker.DataError, match="'labels': its length is not that of 'input_ids'"):
        data.map(lambda row: {"input_ids": row["input_ids"][:3]}).pack("input_ids", 8)[0]
