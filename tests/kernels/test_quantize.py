import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_kernels import Quantized, quantize
from fp4_moe_kernels.formats.codes import E2M1, E4M3, unpack_nibbles
from fp4_moe_kernels.formats.spec import FORMATS
from support.cases import assert_same_bytes, vectors
from support.simulator.driver import install

ROWS, TABLES = vectors("quantize"), vectors("tables")
MX = ["mxfp4_floor", "mxfp4_rceil", "mxfp4_even", "mxfp8_floor", "mxfp8_rceil"]
RECIPES = [
    ("nvfp4", {}),
    ("nvfp4", {"global_scale": 37.3}),
    ("nvfp4", {"scale_rule": "4/6"}),
    ("nvfp4", {"scale_rule": "search"}),
    ("nvfp4", {"scale_rule": "4/6", "global_scale": 37.3}),
    ("fp8", {}),
    *((name[:5], {"scale_rule": name[6:]}) for name in MX),
]


@pytest.fixture(params=["torch", "triton"], scope="module")
def run(request, device):
    def run(x, format, **options):
        q = quantize(x.to(device), format, backend=request.param, **options)
        return Quantized(q.format, *(t.cpu() if torch.is_tensor(t) else t for t in list(vars(q).values())[1:]))

    return run


def expected_nvfp4_codes(name):
    x, codes = ROWS["x"], unpack_nibbles(ROWS[f"{name}.q"])
    zero = (x == 0) | (ROWS[f"{name}.s"] == 0).repeat_interleave(16, 1)
    return torch.where(zero, x.signbit().byte() * 8, codes)


@pytest.mark.parametrize(("kind", "name"), [(E2M1, "e2m1"), (E4M3, "e4m3")])
def test_every_value_tie_and_neighbour_rounds_as_ml_dtypes_does(kind, name):
    assert torch.equal(kind.encode(TABLES[f"{name}.x"]), TABLES[f"{name}.code"])


def test_large_values_saturate():
    x = torch.tensor([1e9, -torch.inf])
    assert E2M1.encode(x).tolist() == [7, 15]
    assert E4M3.encode(x).tolist() == [0x7E, 0xFE]


@pytest.mark.parametrize("name", ["nvfp4_unit", "nvfp4_calibrated", "nvfp4_small"])
def test_static_nvfp4_vectors(run, name):
    q = run(ROWS["x"], "nvfp4", global_scale=ROWS[f"{name}.G"].item())
    assert q.row_scales is None
    assert torch.equal(q.scales, ROWS[f"{name}.s"])
    assert torch.equal(unpack_nibbles(q.data), expected_nvfp4_codes(name))


def test_per_token_nvfp4_vectors(run):
    q = run(ROWS["x"], "nvfp4")
    assert torch.equal(q.row_scales, ROWS["nvfp4_dynamic.inv"])
    assert torch.equal(q.scales, ROWS["nvfp4_dynamic.s"])
    step = E4M3.decode(q.scales).double() * q.row_scales.double()[:, None]
    compared = ((q.scales == 0) | (step > 2.0**-128)).repeat_interleave(16, 1)
    assert compared.float().mean() > 0.95
    assert torch.equal(unpack_nibbles(q.data)[compared], expected_nvfp4_codes("nvfp4_dynamic")[compared])


@pytest.mark.parametrize("name", MX)
def test_mx_vectors(run, name):
    q = run(ROWS["x"], name[:5], scale_rule=name[6:])
    assert torch.equal(q.scales, ROWS[f"{name}.s"])
    compared = (q.scales != 0) | (ROWS["x"].view(133, -1, 32) == 0).all(2) | (name == "mxfp8_rceil")
    assert compared.float().mean() > 0.9
    assert torch.equal(q.data.view(133, 9, -1)[compared], ROWS[f"{name}.q"].view(133, 9, -1)[compared])


@pytest.mark.parametrize("name", MX)
def test_mx_scale_of_every_bf16_maximum(run, name):
    x = torch.zeros(32640, 32, dtype=torch.bfloat16)
    x[:, 5] = -torch.arange(32640, dtype=torch.int16).view(torch.bfloat16)
    scales = run(x.view(30, -1), name[:5], scale_rule=name[6:]).scales
    assert torch.equal(scales.flatten(), TABLES[f"scale.{name}"])


def test_dequantize_vectors():
    v = vectors("dequantize")
    for format, data, scales in (("mxfp4", "fp4", "e8m0_scales"), ("mxfp8", "fp8", "e8m0_scales")):
        assert torch.equal(Quantized(FORMATS[format], v[data], v[scales]).dequantize(), v[format])
    static = Quantized(FORMATS["nvfp4_static"], v["fp4"], v["e4m3_scales"], None, 1 / v["r"][0])
    assert torch.equal(static.dequantize(), v["nvfp4"])


def test_blocks_that_the_vectors_leave_out(run):
    x = torch.zeros(1, 32)
    x[0, :3] = torch.tensor([3.0, -1.0, 0.5]) * 2.0**-127
    q = run(x.bfloat16(), "mxfp4")
    assert q.scales.tolist() == [[0]]
    assert torch.equal(q.dequantize(), x)
    # The block's multiplier, 2^130, is held at the largest FP32 number.
    x[0, :3] = torch.tensor([6.0, 0.0, -3.0]) * 2.0**-130
    q = run(x.bfloat16(), "nvfp4")
    assert (q.row_scales.item(), q.scales[0, 0].item()) == (2.0**-126, 0x18)
    assert unpack_nibbles(q.data)[0, :3].tolist() == [3, 0, 9]


def test_fp8_is_a_true_division_by_the_row_scale(run):
    x = ROWS["x"].float()
    scale = (x.abs().amax(1).double() / 448).float().clamp(min=2.0**-126)
    q = run(ROWS["x"], "fp8")
    assert q.scales is None
    assert torch.equal(q.row_scales, scale)
    quotient = (x.double() / scale.double()[:, None]).float().clamp(-448, 448)
    assert torch.equal(q.data, quotient.to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.parametrize(("format", "options"), RECIPES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_poisons_its_block_and_no_other(run, format, options, poison):
    x = torch.randn(3, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[1, 40] = 0
    want = run(x, format, **options).dequantize()
    x[1, 40] = poison
    q = run(x, format, **options)
    block = {"nvfp4": slice(32, 48), "fp8": slice(0, 96)}.get(format, slice(32, 64))
    want[1, block] = torch.nan
    torch.testing.assert_close(q.dequantize(), want, rtol=0, atol=0, equal_nan=True)
    assert not (unpack_nibbles(q.data) if "fp4" in format else q.data)[1, block].any()


@st.composite
def matrices(draw):
    """Rows of any size from subnormal to huge, with outliers, signed zeros and the odd NaN."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    rows, width = draw(st.integers(0, 9)), 32 * draw(st.integers(1, 9))
    x = torch.randn(rows, width, generator=generator)
    x *= torch.exp2(torch.randint(-140, 120, (rows, 1), generator=generator) * draw(st.sampled_from([0, 0.1, 1])))
    for value in (0.0, -0.0, 100.0, draw(st.sampled_from([1.0, torch.nan, torch.inf]))):
        x = torch.where(torch.rand(x.shape, generator=generator) < 0.004, x * value, x)
    return x.to(draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32])))


@pytest.mark.parametrize(("format", "options"), RECIPES)
@given(x=matrices())
def test_triton_equals_torch(device, format, options, x):
    assert_same_bytes(quantize(x.to(device), format, backend="triton", **options), quantize(x, format, **options))


@pytest.mark.simulated
@pytest.mark.parametrize("gpu", ["sm_89", "sm_90", "sm_120"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8"])
def test_the_compiled_quantizer_gives_the_same_bytes(gpu, format):
    install(gpu)
    # Every BF16 mantissa against every BF16 row maximum, at both ends of the range as well.
    mantissas = 1 + torch.arange(128) / 128
    grid = torch.cat([mantissas[:, None].expand(-1, 32) * 2, -mantissas.expand(128, -1)], dim=1)
    others = torch.nn.functional.pad(ROWS["x"], (0, 32)).view(-1, 160)
    x = torch.cat([grid, grid * 2.0**-118, grid * 2.0**126, others]).bfloat16()
    x[-3, 5], x[-2, 40], x[-1, 159] = torch.nan, torch.inf, -torch.inf
    assert_same_bytes(quantize(x, format, backend="triton"), quantize(x, format, backend="torch"))


@pytest.mark.simulated
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("format", "options"), [RECIPES[0], RECIPES[4], RECIPES[5]])
def test_the_compiled_quantizer_on_other_types(dtype, format, options):
    install("sm_120")
    x = torch.randn(40, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-7, 4, 40)[:, None]
    x[3, 5], x[4, 40], x[5, :20], x[6] = torch.nan, torch.inf, -0.0, 0.0
    x = x.to(dtype)
    assert_same_bytes(quantize(x, format, backend="triton", **options), quantize(x, format, backend="torch", **options))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, 7), (torch.float16, 10)])
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_every_mantissa_under_every_row_maximum(device, dtype, bits, format):
    """The GPU's approximate reciprocal is not the simulator's."""
    mantissas = 1 + torch.arange(2**bits, device=device) / 2**bits
    values = torch.cat([mantissas * 2.0**-binade for binade in range(1, 20)])
    grid = torch.cat([mantissas[:, None].expand(-1, 16), values.expand(len(mantissas), -1)], dim=1)
    for exponent in range(-126, 128) if dtype == torch.bfloat16 else (-14, 0, 15):
        x = (grid * 2.0**exponent).to(dtype)
        got, want = quantize(x, format, backend="triton"), quantize(x, format, backend="torch")
        assert torch.equal(got.data, want.data) and torch.equal(got.row_scales, want.row_scales), exponent


@given(x=matrices(), format=st.sampled_from(["nvfp4", "mxfp4", "mxfp8", "fp8"]))
def test_the_error_is_bounded_by_the_row_maximum(x, format):
    x = x[x.isfinite().all(1) & (x.abs().amax(1) > 1e-30)]
    error = (quantize(x, format).dequantize() - x.float()).abs().amax(1)
    assert (error <= x.float().abs().amax(1) * (0.26 if "fp4" in format else 1 / 16)).all()


def test_trying_more_scales_lowers_the_error_of_ordinary_nvfp4():
    x = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    plain, better, best = (
        (quantize(x, "nvfp4", scale_rule=rule).dequantize() - x.float()).norm() for rule in ("max", "4/6", "search")
    )
    assert better < 0.95 * plain and best < 0.95 * better
    exact = torch.tensor([[4.0, 3, 2, 1.5, 1, 0.5, 0, -3] * 2])  # 3 is no code once 4 is scaled to 6
    assert torch.equal(quantize(exact, "nvfp4", global_scale=1.0, scale_rule="4/6").dequantize(), exact)


def test_a_half_block_is_filled_with_zeros(run):
    x = ROWS["x"][:5, :24]
    assert_same_bytes(run(x, "nvfp4"), run(torch.nn.functional.pad(x, (0, 8)), "nvfp4"))


@pytest.mark.parametrize(
    ("shape", "format", "options", "message"),
    [
        ((2, 32), "int4", {}, "nvfp4, nvfp4_static, mxfp4"),
        ((2, 48), "mxfp4", {}, "multiple of 32 columns, not 48"),
        ((32,), "nvfp4", {}, "matrix"),
        ((2, 32), "mxfp8", {"scale_rule": "even"}, "rceil, floor"),
        ((2, 32), "mxfp4", {"global_scale": 2.0}, "no global scale"),
        ((2, 32), "nvfp4", {"global_scale": 0.0}, "positive"),
        ((2, 32), "nvfp4", {"global_scale": float("nan")}, "positive"),
        ((2, 32), "nvfp4", {"backend": "cuda"}, "auto, triton, cpu, torch"),
    ],
)
def test_bad_arguments_are_explained(shape, format, options, message):
    with pytest.raises(ValueError, match=message):
        quantize(torch.ones(shape), format, **options)
