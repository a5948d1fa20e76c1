"""`fp4-moe eval --tasks`, against a stand-in server whose replies are known."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import transformers

from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.evaluate.questions import question_task
from fp4_moe_plugin.evaluate.tasks import _own_name

RIGHT = [
    ("It is 18.", 18.0),
    ("2 + 16 = 18.00 dollars...", "So 18.\n#### 18"),
    ("$1,234.50", "1234.5"),
    ("1234", "#### 1,234"),
    ("about -3", -3),
    ("9-3", 3),
    ("it is .5", 0.5),
    ("0", 0),
]
WRONG = [("180", 18.0), ("18, or else 19", 18), ("no idea", 0), ("-3", 3), ("1.8", 18), ("1,8", 18)]


@pytest.fixture
def echo_server(source):
    """It replies with the question itself."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    class Handler(BaseHTTPRequestHandler):
        def reply(self, body):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.reply({"data": [{"id": str(source), "max_model_len": 512}]})

        def do_POST(self):
            (prompt,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
            text = tokenizer.decode(prompt).removeprefix("Question:").removesuffix("Answer:")
            self.reply({"choices": [{"index": 0, "text": text}]})

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write_questions(path, pairs):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(json.dumps({"Question": reply, "answer": answer}) for reply, answer in pairs))
    return str(path)


def test_scores_go_by_value_and_each_file_has_its_row(cli, source, echo_server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    right = write_questions(tmp_path / "a" / "test.jsonl", RIGHT)
    wrong = write_questions(tmp_path / "b" / "test.jsonl", WRONG)
    (mixed := tmp_path / "some, not all.csv").write_text("question,answer\n1,1\n2,2\n3,3.0\n4,5")
    out, error = cli("eval", source, "--server", echo_server, "--tasks", right, wrong, mixed, "--json")
    assert error is None
    rows = [json.loads(line) for line in out.splitlines()]
    assert [(row["task"], row["value"], row["samples"]) for row in rows] == [
        (right, 1, len(RIGHT)),
        (wrong, 0, len(WRONG)),
        ("some, not all", 0.75, 4),
    ]
    assert (rows[2]["metric"], rows[2]["stderr"]) == ("exact_match,last-number", 0.25)


def test_a_tasks_score_is_printed_before_the_next_task_runs(cli, source, echo_server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    right = write_questions(tmp_path / "right.jsonl", RIGHT)
    (tmp_path / "broken.yaml").write_text("[")
    out, error = cli("eval", source, "--server", echo_server, "--tasks", right, tmp_path / "broken.yaml")
    assert out.splitlines()[1].split()[:3] == ["right", "exact_match,last-number", "1.0000"]
    assert "could not run" in error and "broken.yaml" in error


def test_a_yaml_tasks_name_is_known_before_it_runs(tmp_path):
    (tmp_path / "a.yaml").write_text("task: sums\nprocess_docs: !function utils.process")
    (tmp_path / "b.yaml").write_text("group: all\ntask: [sums, more]")
    assert [_own_name(str(tmp_path / name)) for name in ("a.yaml", "b.yaml")] == ["sums", "all"]


@pytest.mark.parametrize(
    ("question", "answer", "message"),
    [
        ("a", "Paris", "not a number"),
        ("a", "1,5", "not a number"),
        ("a", None, 'needs a "question" and an "answer"'),
        ("\ud83d", 1, "half of a character"),
    ],
)
def test_a_question_that_cannot_be_scored_is_refused(tmp_path, question, answer, message):
    write_questions(tmp_path / "test.jsonl", [("a", 1), (question, answer)])
    with pytest.raises(InputError, match=f"line 2, .*{message}"):
        question_task(tmp_path / "test.jsonl")
