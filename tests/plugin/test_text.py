import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_plugin import text
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.text import read_text

LINES = st.lists(st.text("ab é<|>[]\u2028", min_size=1).filter(str.strip), min_size=1, max_size=4)


@given(
    lines=LINES,
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\r\n \r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    key=st.sampled_from([None, "text", "Text", " TEXT"]),
    suffix=st.sampled_from([".txt", ".JSONL"]),
    closed=st.booleans(),
)
def test_a_file_as_people_save_it_gives_the_same_text(tmp_path_factory, lines, end, encoding, key, suffix, closed):
    path = tmp_path_factory.mktemp("text") / f"file{suffix if key else '.txt'}"
    saved = [json.dumps({"id": 1, key: line}, ensure_ascii=False) for line in lines] if key else lines
    path.write_bytes((end.join(saved) + end * closed).encode(encoding))
    assert read_text(path) == "\n".join(lines)


@pytest.mark.parametrize(
    "record",
    [
        {"answer": "b", "question": "a"},
        {
            "messages": [
                {"role": "user", "content": "a"},
                {"content": [{"type": "text", "text": "b"}], "role": "assistant"},
            ]
        },
        {"text": "a\r\n\r\nb", "prompt": "a"},
    ],
)
def test_common_records(tmp_path, record):
    (tmp_path / "file.jsonl").write_text(json.dumps(record))
    assert read_text(tmp_path / "file.jsonl") == "a\nb"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        ('{"text": "a"}'.encode("utf-16"), "not UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "not UTF-8"),
        (b'{"text": "a"}\n\n{"text": ', "Line 3 .* not a JSON object"),
        (b'[{"text": "a"}]', "one whole object a line"),
        (b'{"label": "a"}', 'Line 1 .* under "text"'),
        (b"a" * 101, "larger than"),
    ],
)
def test_bad_files_are_explained(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(text, "MAX_BYTES", 100)
    (tmp_path / "file.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "file.jsonl")
