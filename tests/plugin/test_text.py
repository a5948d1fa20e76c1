"""Evaluation and calibration text, from the file to the tokens."""

import bz2
import csv
import gzip
import io
import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.modeling import records
from fp4_moe_plugin.modeling.text import read_text
from fp4_moe_plugin.modeling.tokenizer import Tokenizer
from support.checkpoints import edited

LINES = st.lists(st.text("ab é<|>[]\u2028", min_size=1).filter(str.strip), min_size=1, max_size=4)
CELLS = st.text('ab é,;"\n\t', min_size=0, max_size=6).map(lambda text: f"<{text}>")
CODE = "def f():\n    pass\n\n\ndef g():\n    pass"
TEMPLATE = "{% for m in messages %}#{{ m.role }}:{{ m.content }}{% endfor %}"
CHAT = [{"role": "user", "content": "a question"}, {"role": "assistant", "content": "a reply"}]


def json_lines(*rows):
    return "\n".join(map(json.dumps, rows)).encode()


def as_csv(rows, delimiter=","):
    writer = csv.DictWriter(file := io.StringIO(), list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue().encode("utf-8-sig")


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


WRITERS = {
    "a.jsonl": lambda rows: json_lines(*rows),
    "a.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "wrapped.json": lambda rows: json.dumps({"data": rows}).encode(),
    "a.JSONL.GZ": lambda rows: gzip.compress(json_lines(*rows)),
    "a.csv.bz2": lambda rows: bz2.compress(as_csv(rows)),
    "a.jsonl.zst": lambda rows: pyarrow.compress(json_lines(*rows), "zstd", asbytes=True),
    "a.csv": as_csv,
    "semicolons.csv": lambda rows: as_csv(rows, ";"),
    "a.tsv": lambda rows: as_csv(rows, "\t"),
    "a.parquet": as_parquet,
}


def read(folder, content, name="file.jsonl", fields=()):
    (folder / name).write_bytes(content)
    return read_text(folder / name, fields)


@given(
    lines=LINES,
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\r\n \r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    key=st.sampled_from([None, "text", "Text", " TEXT"]),
    suffix=st.sampled_from([".txt", ".JSONL"]),
    closed=st.booleans(),
)
def test_a_file_as_people_save_it_gives_the_same_text(tmp_path_factory, lines, end, encoding, key, suffix, closed):
    lines = [f" a{line}" for line in lines]
    saved = [json.dumps({"id": 1, key: line}, ensure_ascii=False) for line in lines] if key else lines
    content = (end.join(saved) + end * closed).encode(encoding)
    text = read(tmp_path_factory.mktemp("text"), content, f"file{suffix if key else '.txt'}")
    assert "\n".join(text.passages) == "\n".join(lines)


@pytest.mark.parametrize("name", list(WRITERS))
@given(pairs=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3))
def test_every_format_gives_the_same_text(tmp_path_factory, name, pairs):
    rows = [{"Output": b, "score": 0.5, "id": "x y", "instruction": a} for a, b in pairs]
    text = read(tmp_path_factory.mktemp("text"), WRITERS[name](rows), name)
    assert text.passages == [cell for pair in pairs for cell in pair]
    assert "Left out: id, score." in text.notes[0]


@pytest.mark.parametrize(
    "record",
    [
        {"answer": "a", "question": "q"},
        {"response": "a", "context": "q"},
        {"chosen": "a", "query": "q"},
        {"code": "a", "prompt": "q"},
        {"some_field": "a", "other_field": "q", "input": "", "output": None, "answer": float("nan")},
        {"nested": [{"more": {"z": "a", "y": "q"}}]},
    ],
)
def test_all_of_a_records_text_is_used(tmp_path, record):
    text = read(tmp_path, json_lines(record))
    assert text.passages == ["q", "a"]
    assert "Left out" not in text.notes[0]


def test_what_is_left_out_is_named_and_can_be_chosen(tmp_path):
    content = json_lines({"text": "why? so.", "prompt": "why?", "URL": "a.example", "answer": 18, "votes": [3]})
    text = read(tmp_path, content)
    assert text.passages == ["why? so.", "18"]
    assert "used: text, answer. Left out: prompt (where it repeats other text), url, votes." in text.notes[0]
    text = read(tmp_path, content, fields=["url", "Prompt"])
    assert text.passages == ["a.example", "why?"]
    assert "Left out: answer, text, votes." in text.notes[0]


def test_code_keeps_its_blank_lines(tmp_path):
    for name in ("a.py", "a.txt"):
        assert read(tmp_path, f"\n{CODE}\n\n".replace("\n", "\r\n").encode(), name).passages == [CODE]
    assert read(tmp_path, b"import a\n\nimport b", "a.py").passages == ["import a\n\nimport b"]
    assert read(tmp_path, json_lines({"code": CODE.replace("\n", "\r\n")})).passages == [CODE]


@pytest.mark.parametrize(
    ("name", "content", "fields", "message"),
    [
        ("a.jsonl", b"", (), "is empty"),
        ("a.jsonl", b"\xef\xbb\xbf \r\n", (), "is empty"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), (), "not UTF-8"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16-le"), (), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', (), "from line 3, is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud83d"}', (), "line 2, holds half of a character"),
        ("a.json", b'[{"messages": [{"role": "user", "content": "\\ud83d"}]}]', (), "record 1, holds half"),
        ("a.json", b"[" * 1999, (), "not valid JSON"),
        ("a.json", b"[]", (), "has no text"),
        ("a.jsonl", b'{"label": "a"}', (), "no text. Its fields are: label. .* --text-field"),
        ("a.jsonl", b'{"text": "a"}', ["body"], "no field 'body'. Its fields are: text"),
        ("a.txt", b"a", ["text"], "plain text"),
        ("a.csv", b"one sentence\nand another", (), "must name the columns.*--text-field"),
        ("a.csv", b"text\na, b", (), "line 2, .* 2 cells"),
        ("a.csv", b'text\n"a\nb', (), "not valid CSV"),
        ("a.csv", b"text,Text\na,b", (), "2 columns are named 'text'"),
        ("a.parquet", b"PAR1", (), "not a whole Parquet file"),
        ("a.txt.gz", gzip.compress(b"some text")[:-9], (), "cannot be read"),
        ("a.txt", b"a" * 2001, (), "holds more than"),
        ("a.txt.gz", gzip.compress(b"a" * 2001), (), "holds more than"),
        ("a.parquet", as_parquet([{"text": "a" * 10}] * 999), (), "holds more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_get_one_line(tmp_path, monkeypatch, name, content, fields, message):
    monkeypatch.setattr(records, "MAX_BYTES", 2000)
    with pytest.raises(InputError, match=message) as error:
        read(tmp_path, content, name, fields)
    assert "\n" not in str(error.value)


@pytest.fixture
def tokens_of(source, tmp_path):
    """A file's tokens with the special one, `#`, shown as `<end>`; and the tokenizer's notes."""

    def run(content, template=TEMPLATE, name="file.jsonl"):
        folder = shutil.copytree(source, tmp_path / "model", dirs_exist_ok=True)
        library = transformers.AutoTokenizer.from_pretrained(folder)
        library.add_special_tokens({"eos_token": "<eos>"})
        library.chat_template = template and template.replace("#", "<eos>")
        library.save_pretrained(folder)
        tokenizer = Tokenizer(Checkpoint(edited(folder, folder, vocab_size=257)))
        ids = tokenizer.first(read(tmp_path, content, name), most=999, least=1).tolist()
        shown = library.decode([library.convert_tokens_to_ids("#") if i == 256 else i for i in ids])
        return shown.replace("\u200b", ""), tokenizer.notes

    return run


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "prompt": "a question"},
        CHAT,
        {"conversations": [{"From": "human", "value": "a question"}, {"from": "gpt", "value": "a reply"}]},
        {"chosen": [CHAT[0], {"role": "assistant", "content": [{"type": "text", "text": "a reply"}]}]},
    ],
)
def test_chats_go_through_the_chat_template(tokens_of, record):
    assert tokens_of(json_lines(record)) == ("#user:a question#assistant:a reply", [])


def test_what_a_template_does_not_show_is_still_used(tokens_of):
    call = {"type": "function", "function": {"name": "add", "arguments": "1, 2"}}
    reply = CHAT[1] | {"reasoning_content": "let me think", "tool_calls": [call]}
    shown, _ = tokens_of(json_lines({"messages": [CHAT[0], reply]}))
    assert shown == "#user:a question#assistant:a reply\nlet me think\n1, 2\nadd"


@pytest.mark.parametrize(
    ("template", "note"), [(None, "no chat template"), ("{{ raise_exception('no such role') }}", "no such role")]
)
def test_chats_without_a_template_that_takes_them_are_plain_text(tokens_of, template, note):
    shown, notes = tokens_of(json_lines(CHAT, CHAT), template)
    assert shown == "a question\na reply\na question\na reply"
    assert len(notes) == 1 and note in notes[0]


def test_names_of_special_tokens_stay_text(tokens_of):
    assert tokens_of(b"a <eos>", name="a.txt")[0] == "a <eos>"
    content = json_lines({"title": "<eos>!", "messages": [{"role": "user", "content": "a <eos>"}]})
    assert tokens_of(content)[0] == "<eos>!\n#user:a <eos>"


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(tokens_of):
    assert tokens_of(json_lines(CHAT), "{{ strftime_now('%F') }}" + TEMPLATE)[0].startswith("2025-01-01#user")


def test_calibration_windows_cover_a_long_text_and_use_all_of_a_short_one(source, tmp_path):
    tokenizer = Tokenizer(Checkpoint(source))
    for size in (2048, 40_000):
        windows = tokenizer.spread(read(tmp_path, b"a" * size + b"b" * size, "a.txt"), most=1024)
        assert windows.shape == (4, 256)
        assert windows[0, 0] != windows[-1, -1]
    assert tokenizer.spread(read(tmp_path, b"a" * 500, "a.txt"), most=1024).shape == (2, 250)
