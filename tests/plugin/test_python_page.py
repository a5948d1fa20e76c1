"""The examples of docs/python.md, which hold their own assertions. `test_exchange.py` runs those that need ranks."""

from support.pages import examples_of, run_examples


def test_every_section_with_an_example_is_run():
    sections = ["load_model", "load_experts", "ExpertWeights", "Fp4Experts", "Exchange"]
    assert list(examples_of("python.md")) == sections


def test_loading(tiny, tmp_path, monkeypatch):
    (tmp_path / ".demo").mkdir()
    (tmp_path / ".demo" / "granite-nvfp4").symlink_to(tiny("modelopt").folder)
    monkeypatch.chdir(tmp_path)
    assert run_examples("python.md", "load_model")["tokens"].shape == (1, 7)
    assert run_examples("python.md", "load_experts")["y"].any()


def test_weights_and_experts():
    assert run_examples("python.md", "ExpertWeights", "Fp4Experts")["y"].shape == (4, 128)


def test_the_example_of_a_message():
    assert run_examples("exchange.md", "The message")["messages"].shape == (4, 4080)
