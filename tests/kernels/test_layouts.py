import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_kernels import (
    apply_mxfp8_scale,
    expand_block_scale,
    get_block_scale_offset,
    pad_expert_offsets,
    quantize,
    to_block_scale,
)
from fp4_moe_kernels.formats.layouts import ScaleLayout
from support.cases import assert_same_bytes, poisoned_memory, vectors

LAYOUT = vectors("layout")
ROWS = vectors("quantize")
BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])


@pytest.mark.parametrize("case", sorted(key.removesuffix(".shape") for key in LAYOUT if key.endswith(".shape")))
def test_nvmath_vectors(case):
    format = case.split(".")[1]
    axis = int(case.split(".")[2].removeprefix("axis"))
    shape = tuple(LAYOUT[f"{case}.shape"].tolist())
    index = LAYOUT[f"{case}.index"]
    want = LAYOUT[f"{case}.offset"]
    assert get_block_scale_offset(tuple(index), shape, format, axis=axis).tolist() == want.tolist()
    assert get_block_scale_offset(index[:, 7].tolist(), shape, format, axis=len(shape) + axis) == want[7].item()
    scales = LAYOUT[f"{case}.scales"]
    flat = LAYOUT[f"{case}.flat"]
    assert torch.equal(to_block_scale(scales, shape, format, axis=axis), flat)
    block = 16 if format == "nvfp4" else 32
    assert torch.equal(expand_block_scale(flat, shape, format, axis=axis), scales.repeat_interleave(block, axis))


def test_worked_examples():
    assert [get_block_scale_offset((5, j), (128, 128), "nvfp4", axis=-1) for j in (2, 5)] == [82, 593]
    assert pad_expert_offsets(torch.tensor([0, 100, 300, 400])).tolist() == [0, 1, 1]
    assert ScaleLayout("cdna4", 224).offset(2 * 64 + 49, 13) == 36167


def test_a_tensor_tells_its_axis_and_its_packing():
    packed = torch.empty(128, 64, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert get_block_scale_offset((5, 5), packed, "nvfp4") == get_block_scale_offset((5, 5), packed.T, "nvfp4") == 593
    with pytest.raises(ValueError, match="outside"):
        get_block_scale_offset((5, 5), packed.view(torch.uint8), "nvfp4")


@pytest.mark.parametrize(
    ("index", "operand", "format", "axis", "message"),
    [
        ((0,), (128,), "nvfp4", -1, "2 dimensions"),
        ((0, 0, 0), (128, 128), "nvfp4", -1, "3 entries"),
        ((0, 0), (128, 128), "nvfp4", None, "Give axis"),
        ((0, 0), [128, 128], "nvfp4", -1, "tuple"),
        ((0, 0, 0), (2, 128, 128), "nvfp4", 0, "-1 or -2"),
        ((0, 0), (0, 128), "nvfp4", -1, "positive"),
        ((0, 0), (64, 128), "nvfp4", -1, "multiple of 128"),
        ((0, 0), (128, 64), "mxfp4", -1, "multiple of 128"),
        ((-1, 0), (128, 128), "nvfp4", -1, "outside"),
        ((0, 0), (128, 128), "fp8", -1, "nvfp4, mxfp4 or mxfp8"),
        ((0, 0), torch.empty(128, 128), "nvfp4", -2, "strides"),
        ((0, 0), torch.empty(128, 128, dtype=torch.float8_e5m2), "nvfp4", None, "cannot be"),
        ((0, 0), torch.empty(128, 128, dtype=torch.float4_e2m1fn_x2), "mxfp8", None, "cannot be"),
    ],
)
def test_bad_offsets_are_explained(index, operand, format, axis, message):
    with pytest.raises(ValueError, match=message):
        get_block_scale_offset(index, operand, format, axis=axis)


def test_to_block_scale_checks_types_and_fills_out():
    scales = torch.ones(128, 4).to(torch.float8_e4m3fn)
    out = torch.zeros(512, dtype=torch.float8_e4m3fn)
    assert to_block_scale(scales, (128, 64), "nvfp4", axis=-1, out=out) is out
    assert out.float().eq(1).all()
    with pytest.raises(TypeError):
        to_block_scale(scales, (128, 128), "mxfp8", axis=-1)
    with pytest.raises(ValueError, match="operand needs"):
        to_block_scale(scales, (128, 128), "nvfp4", axis=-1)
    with pytest.raises(ValueError, match="out must be"):
        to_block_scale(scales, (128, 64), "nvfp4", axis=-1, out=out.view(torch.uint8))


def test_apply_mxfp8_scale_picks_the_smallest_type():
    x = torch.full((128, 128), 1.5).to(torch.float8_e4m3fn)
    for byte, dtype in ((128, torch.float16), (100, torch.float32), (255, torch.float64)):
        got = apply_mxfp8_scale(x, torch.full((512,), byte, dtype=torch.uint8))
        assert got.dtype == dtype
        assert got.double().eq(1.5 * 2.0 ** (byte - 127)).all()
    with pytest.raises(ValueError, match="normal range"):
        apply_mxfp8_scale(x, torch.full((512,), 100, dtype=torch.uint8), torch.float16)
    q = quantize(torch.randn(128, 256, generator=torch.Generator().manual_seed(0)), "mxfp8", layout="interleaved")
    assert torch.equal(apply_mxfp8_scale(q.data.view(torch.float8_e4m3fn), q.scales, torch.float32), q.dequantize())


def test_padded_grouped_and_preshuffled_vectors():
    assert torch.equal(ScaleLayout("interleaved", 6).arrange(LAYOUT["padded.scales"]), LAYOUT["padded.flat"])
    assert torch.equal(
        ScaleLayout("cdna4", 24).arrange(LAYOUT["preshuffle.scales"].flatten(0, 1)), LAYOUT["preshuffle.flat"].flatten()
    )
    offsets = LAYOUT["grouped.row_offsets"]
    assert ((offsets[:-1] // 128 + pad_expert_offsets(offsets)) * 1024).tolist() == LAYOUT[
        "grouped.first_byte"
    ].tolist()


@BACKENDS
def test_the_quantizer_writes_the_interleaved_vectors(device, backend):
    x = ROWS["x"].to(device)
    scale = ROWS["nvfp4_calibrated.G"]
    with poisoned_memory():
        nvfp4 = quantize(x, "nvfp4", global_scale=scale, layout="interleaved", backend=backend)
        mxfp8 = quantize(x, "mxfp8", layout="interleaved", backend=backend)
    assert torch.equal(nvfp4.scales.cpu(), ROWS["nvfp4_calibrated.s_interleaved"])
    assert torch.equal(mxfp8.scales.cpu(), ROWS["mxfp8_rceil.s_interleaved"])
    assert mxfp8.data.shape == (133, 288)


@given(
    rows=st.sampled_from([0, 1, 31, 129]),
    blocks=st.integers(1, 9),
    spare=st.integers(0, 3),
    recipe=st.sampled_from([("nvfp4", "interleaved"), ("mxfp4", "cdna4"), ("mxfp8", "interleaved"), ("fp8", "rows")]),
)
def test_layouts_and_padding_change_no_value(device, rows, blocks, spare, recipe):
    x = torch.randn(rows, 32 * blocks, generator=torch.Generator().manual_seed(blocks)).bfloat16()
    options = {"layout": recipe[1], "padded_columns": 32 * (blocks + spare)}
    with poisoned_memory():
        q = quantize(x.to(device), recipe[0], backend="triton", **options)
    assert_same_bytes(q, quantize(x, recipe[0], **options))
    assert torch.equal(
        q.dequantize().cpu(), torch.nn.functional.pad(quantize(x, recipe[0]).dequantize(), (0, 32 * spare))
    )


@pytest.mark.gpu
def test_the_interleaved_output_feeds_scaled_mm(device):
    if torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("needs sm_100 or later")
    torch.manual_seed(0)
    a, b = (
        quantize(torch.randn(n, 256, device=device), "nvfp4", global_scale=1.0, layout="interleaved") for n in (144, 80)
    )
    operands = a.data.view(torch.float4_e2m1fn_x2), b.data.view(torch.float4_e2m1fn_x2).T
    got = torch._scaled_mm(*operands, *(q.scales.view(torch.float8_e4m3fn) for q in (a, b)), out_dtype=torch.float32)
    torch.testing.assert_close(got, a.dequantize() @ b.dequantize().T, rtol=1e-3, atol=1e-3)
