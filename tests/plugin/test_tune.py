"""`bench --tune` and the option `tiles`. A stand-in gives the times, so these need no GPU."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_kernels import SWIGLU, Tile, Tiles, Usage
from fp4_moe_kernels.backends.gpu.schedule import schedule_for
from fp4_moe_kernels.gemm.portable import PortableGemm
from fp4_moe_plugin import cli
from fp4_moe_plugin.bench import tune
from fp4_moe_plugin.bench.shapes import Shape
from fp4_moe_plugin.bench.tune import Result, tune_layers, winners
from fp4_moe_plugin.checkpoint.config import Declaration
from fp4_moe_plugin.checkpoint.dialects.base import Scheme
from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.builder import LayerSettings, build_layer
from fp4_moe_plugin.loading.collector import Collector
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.loading.tile_file import TileFile, TunedLayer, TunedShape, Winner, gpu_name, read_tiles

SHAPE = Shape(hidden=256, intermediate=64, experts=4, top_k=1)
OPTIONS = Options("bf16", backend="triton", gemm="portable")
TUNED = TunedShape(256, 64, 4, 1, weights="nvfp4", activations="bf16", kernel="portable")
WEIGHT_ONLY = Declaration(dialect=None, schemes={None: Scheme("nvfp4", "bf16")})
TILE = Tile(pairs=16, weight_rows=64, warps=4, stages=3)
SPLIT = Tiles(replace(TILE, split=2), TILE)
FILE = TileFile("NVIDIA A100", (TunedLayer(TUNED, (Winner(3, 6, SPLIT),)),))


@pytest.fixture(autouse=True)
def _forget_schedules():
    """Some are made while the GEMM is patched."""
    yield
    schedule_for.cache_clear()


def run_tuner(path, device, monkeypatch):
    """The first GEMM's split takes 5 us where it is 2, and otherwise 10."""

    def microseconds(steps, device):
        ((_, tiles),) = steps[0].func.layer.shape.tiles
        return 5.0 if tiles.first.split == 2 else 10.0

    monkeypatch.setattr(tune, "microseconds", microseconds)
    monkeypatch.setattr(PortableGemm, "split_for", lambda *arguments: 1)
    return list(tune_layers(path, {"tiny": SHAPE}, [OPTIONS], [1], False, device))


def built(path, device, hidden=256):
    collector = Collector(LayerLayout("experts", 4, hidden, 64), WEIGHT_ONLY, device)
    settings = LayerSettings(SWIGLU, Usage(top_k=1))
    return build_layer(collector, replace(OPTIONS, tiles=str(path)), settings, dummy=True).experts


def test_the_winner_is_written_beside_other_layers_and_then_served(tmp_path, device, monkeypatch):
    path = tmp_path / "tiles.json"
    other = TunedLayer(replace(TUNED, hidden=512), ())
    TileFile(gpu_name(device), (other, TunedLayer(TUNED, ()))).write(path)
    assert "the defaults, 10.0 us, lose to tuned tiles, 5.0 us" in run_tuner(path, device, monkeypatch)[-1]
    assert TileFile.read(path, gpu_name(device)).layers == (other, TunedLayer(TUNED, (Winner(1, 1, SPLIT),)))
    assert built(path, device).layer.shape.tiles == ((range(1, 2), SPLIT),)
    with pytest.raises(InputError, match=r"for 512,64,4,1 .*; 256,64,4,1 .* this layer is 128,64,4,1 .*--shape 128,"):
        built(path, device, hidden=128)


def test_a_fast_tile_that_is_wrong_does_not_win(tmp_path, device, monkeypatch, capsys):
    product = PortableGemm.product

    def skipping_half_of_k(gemm, plan):
        return product(gemm, replace(plan, k=128) if plan.tile.split == 2 else plan)

    monkeypatch.setattr(PortableGemm, "product", skipping_half_of_k)
    assert "are best" in run_tuner(tmp_path / "tiles.json", device, monkeypatch)[-1]
    assert "left out Tiles(" in capsys.readouterr().err


def test_a_file_that_is_not_ours_is_left_alone(tmp_path, device, monkeypatch):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="is not JSON"):
        run_tuner(tmp_path / "notes", device, monkeypatch)
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "tiles.json"
    FILE.write(path)
    path.write_text("\n" + json.dumps(json.loads(path.read_text()), sort_keys=True, indent=1), encoding, newline="\r\n")
    assert read_tiles(path, "NVIDIA A100", TUNED, num_ids=4) == {range(3, 7): SPLIT}
    assert read_tiles(path, "NVIDIA A100", TUNED, num_ids=16) == {range(9, 25): SPLIT}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("A100", "H100"), "tuned on NVIDIA H100, but this is NVIDIA A100"),
        (lambda text: text.replace("bf16", "fp8"), "fp8 activations.* but this layer is .*bf16 activations"),
        (lambda text: text.replace('"warps"', '"Warps"'), r"at layers.0.winners.0.tiles.first.warps, Field required"),
        (lambda text: text.replace('"split"', '"splits"'), r"at layers.0.winners.0.tiles.first.splits, Unexpected"),
        (lambda text: text.replace('"pairs": 16', '"pairs": 32', 1), "the same pairs"),
        (lambda text: text[:-9], "is not JSON"),
        (lambda text: "[" * 99999, "is not JSON"),
        (lambda text: text + " " * 2**20, "over 1 MiB"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, change, message):
    path = tmp_path / "tiles.json"
    FILE.write(path)
    path.write_text(change(path.read_text()))
    with pytest.raises(InputError, match=message):
        read_tiles(path, "NVIDIA A100", TUNED, num_ids=4)


@given(st.sets(st.integers(1, 20000), min_size=1))
def test_a_winner_serves_its_own_batch_and_near_ones_only(counts):
    counts = sorted(counts)
    found = list(winners([Result(count, 2.0, 1.0, SPLIT) for count in counts]))
    last = 0
    for count, winner in zip(counts, found, strict=True):
        assert last < winner.least_tokens <= count <= winner.most_tokens
        assert 2 * count <= 3 * winner.least_tokens and 2 * winner.most_tokens <= 3 * count
        last = winner.most_tokens


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "its --shape on one rank"),
        (["--shape", "glm-5", "--activations", "fp8", "--wire"], "Drop --peers, --wire"),
        (["--shape", "glm-5", "--activations", "fp8"], "there is no GPU here"),
    ],
)
def test_bad_commands_are_explained(tmp_path, monkeypatch, arguments, message):
    monkeypatch.setenv("FP4_MOE_CPU", "1")
    with pytest.raises(SystemExit, match=message):
        cli.main(["bench", "--tune", str(tmp_path / "tiles.json"), *arguments])
    assert not list(tmp_path.iterdir())


def test_tiles_are_refused_on_the_cpu_backend(tmp_path):
    collector = Collector(LayerLayout("experts", 4, 256, 64), WEIGHT_ONLY, torch.device("cpu"))
    with pytest.raises(InputError, match="for the triton backend"):
        build_layer(collector, Options(tiles="tiles.json"), LayerSettings(SWIGLU, Usage()), dummy=True)
