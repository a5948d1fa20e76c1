"""Every tile that a batch can get, compiled for its GPU and read as machine code."""

import math
import re

import pytest
import torch

from fp4_moe_kernels import SWIGLU_OAI, Activation, TokenFormat
from support import sass
from support.counts import per_value, per_weight
from support.offline import GPUS, Case, cache_keys_of, compile_layer, compile_wire, offsets_after_a_small_layer
from support.tiles import compile_tiles

QWEN = {"hidden": 2048, "intermediate": 768, "experts": 128, "top_k": 8, "weights": "nvfp4"}
MIXTRAL = {"hidden": 4096, "intermediate": 14336, "experts": 8, "top_k": 2, "weights": "nvfp4"}
GPT_OSS = {
    "hidden": 2880,
    "intermediate": 2880,
    "experts": 128,
    "top_k": 4,
    "weights": "mxfp4",
    "activation": SWIGLU_OAI,
    "bias": True,
}
NEMOTRON = {
    "hidden": 2688,
    "intermediate": 1856,
    "experts": 128,
    "top_k": 6,
    "weights": "nvfp4",
    "activation": Activation("relu2", gated=False),
}
BLOCK_SCALED_LAYERS = ((QWEN, "nvfp4"), (GPT_OSS, "mxfp4"), (GPT_OSS | {"hidden": 3072}, "mxfp8"))
BLOCK_SCALED_KINDS = {"nvfp4": "mxf4nvf4", "mxfp4": "mxf4(nvf4)?", "mxfp8": "mxf8f6f4"}


def name(case):
    dtype = "-fp16" * (case.dtype == torch.float16)
    return f"{case.gpu}-{case.hidden}x{case.intermediate}-{case.weights}-{case.activations}{dtype}"


def gemms_of(compiler, case, batches=None):
    binaries = compiler(compile_layer, case, batches)
    for binary in binaries:
        assert binary.shared <= GPUS[case.gpu].shared_memory
        assert ("griddepcontrol.wait" in binary.assembly) == binary.is_dependent, binary.name
        if "gemm" not in binary.name:  # the quantizer's arithmetic keeps subnormals
            assert not re.search(r"(mul|div\.rn|fma\.rn|add)\.ftz", binary.assembly)
    return [binary for binary in binaries if "gemm" in binary.name]


@pytest.mark.parametrize(
    "case",
    [
        Case("sm_90", **QWEN, activations="fp8"),
        pytest.param(Case("sm_90", **QWEN, activations="nvfp4"), marks=pytest.mark.slow),
        pytest.param(Case("sm_90", **QWEN, activations="bf16", dtype=torch.float16), marks=pytest.mark.slow),
        Case("sm_90", **GPT_OSS, activations="bf16"),
        pytest.param(Case("sm_90", **GPT_OSS, activations="fp8", ranks=2, exchange=True), marks=pytest.mark.slow),
        pytest.param(Case("sm_90", **MIXTRAL, activations="fp8"), marks=pytest.mark.slow),
        *(
            pytest.param(Case("sm_90", **shape, activations=activations, dtype=dtype), marks=pytest.mark.slow)
            for shape in (MIXTRAL, GPT_OSS, NEMOTRON)
            for activations in ("bf16", "nvfp4_static", "mxfp8")
            for dtype in (torch.bfloat16, torch.float16)
        ),
    ],
    ids=name,
)
def test_hopper_tiles_use_wgmma_without_spills_or_hazards(compiler, case):
    gemms = [gemm for gemm in gemms_of(compiler, case) if "hopper" in gemm.name]
    assert {gemm.plan.tile.pairs for gemm in gemms} >= {16, 32, 64, 128} | (
        {256} if case.experts == 8 and case.activations == "fp8" else set()
    )
    for gemm in gemms:
        loops = sass.main_loops(gemm.sass)
        assert len(loops) == gemm.plan.warpgroups * {16: 1, 32: 2}.get(gemm.plan.tile.pairs, 3), gemm.plan
        for loop in loops:
            assert any(op.startswith("QGMMA" if case.activations == "fp8" else "HGMMA") for op in loop)
            assert not sass.spills(loop), gemm.plan
        assert not sass.hazards(gemm.sass), gemm.plan


@pytest.mark.parametrize(
    "case",
    [
        Case("sm_80", **QWEN, activations="bf16"),
        *(
            pytest.param(Case(gpu, **shape, activations=activations, dtype=dtype), marks=pytest.mark.slow)
            for gpu in ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120", "sm_121")
            for shape in (MIXTRAL, GPT_OSS)
            for activations, dtype in (("bf16", torch.bfloat16), ("bf16", torch.float16), ("fp8", torch.bfloat16))
            if activations != "fp8" or gpu not in ("sm_80", "sm_86")
        ),
    ],
    ids=name,
)
def test_mma_tiles_decode_cheaply_and_do_not_spill(compiler, case):
    gemms = gemms_of(compiler, case)
    assert {gemm.plan.tile.pairs for gemm in gemms} == {8, 16, 32, 64}
    product = "QMMA" if case.activations == "fp8" and case.gpu != "sm_100" else "HMMA"  # sm_100 widens FP8
    for gemm in gemms:
        tile = gemm.plan.tile
        assert tile.stages >= 2
        for loop in sass.main_loops(gemm.sass):
            assert any(op.startswith(product) for op in loop)
            assert any(op.startswith("LDGSTS") for op in loop)  # an asynchronous copy
            assert not sass.spills(loop), gemm.plan
        if tile.pairs == 8 and case.dtype == torch.bfloat16:
            assert per_weight(gemm) <= 3.3, gemm.plan


def test_the_hazard_check_sees_a_hazard():
    loop = """
        .L_x_1:
        LOP3.LUT R5, R9, 0x7, RZ, 0xc0, !PT ;
        HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0 ;
        WARPGROUP.DEPBAR.LE gsb0, 0x{pending} ;
        @P0 BRA `(.L_x_1) ;
    """
    assert len(sass.hazards(loop.format(pending=1))) == 1
    assert not sass.hazards(loop.format(pending=0))


def cases_of(gpus, layers, quick):
    """All are slow but `quick`, a GPU with a format."""
    return [
        pytest.param(Case(gpu, **shape, activations=format), marks=() if (gpu, format) == quick else pytest.mark.slow)
        for gpu in gpus
        for shape, format in layers
    ]


def assert_block_scaled(gemm, opcode, activations):
    products = re.findall(r"(?:tcgen05\.mma|mma\.sync)\S+", gemm.assembly)
    kind = BLOCK_SCALED_KINDS[activations]
    assert products, gemm.plan
    assert all(re.match(rf"{opcode}\S*kind::{kind}\.block_scale", text) for text in products), products[0]
    assert not sass.spills(sass.opcodes(gemm.sass)), gemm.plan


@pytest.mark.parametrize("case", cases_of(("sm_120", "sm_121"), BLOCK_SCALED_LAYERS, ("sm_120", "nvfp4")), ids=name)
def test_blackwell_tiles_use_the_block_scaled_instruction(compiler, case):
    gemms = gemms_of(compiler, case)
    assert {gemm.plan.tile.pairs for gemm in gemms} == {16, 32, 64, 128}
    for gemm in gemms:
        assert_block_scaled(gemm, r"mma\.sync", case.activations)


@pytest.mark.parametrize(
    "case",
    cases_of(("sm_100", "sm_103", "sm_110"), BLOCK_SCALED_LAYERS, ("sm_100", "nvfp4"))
    + cases_of(["sm_100"], [(NEMOTRON, "nvfp4"), (MIXTRAL, "nvfp4"), (QWEN | {"intermediate": 256}, "nvfp4")], None),
    ids=name,
)
def test_every_tcgen05_tile_is_pipelined(compiler, case):
    compiled = compiler(compile_tiles, case)
    assert {gemm.plan.tile.pairs for gemm, _ in compiled} == {16, 32, 64, 128, 256}
    for gemm, ttgir in compiled:
        tile = gemm.plan.tile
        assert_block_scaled(gemm, r"tcgen05\.mma", case.activations)
        assert gemm.is_dependent
        assert "tcgen05.cp" in gemm.assembly
        programs_per_sm = 1 if tile.pairs == 256 else 2
        assert programs_per_sm * (gemm.shared + 1024) <= GPUS[case.gpu].shared_memory + 1024, tile
        assert programs_per_sm * int(re.search(r"tcgen05\.alloc.*, (\d+);", gemm.assembly)[1]) <= 512, tile

        steps = math.ceil(gemm.plan.k // tile.step / tile.split)
        loops = re.findall(r"^( +)[^\n]*scf\.for(.*?)^\1}", ttgir, re.S | re.M)
        assert len(loops) == len(sass.main_loops(gemm.sass)) > 0 or steps <= tile.stages  # or it is unrolled
        for _, loop in loops:
            assert_pipelined(loop, loads=steps > tile.stages, ahead=steps if steps <= tile.stages else tile.stages - 1)
        for loop in sass.main_loops(gemm.sass):  # no operand passes through registers
            assert not [op for op in loop if re.match(r"(LDG|LDS|LDSM|STS|LDTM|STTM)\b", op)], tile


def assert_pipelined(loop, loads, ahead):
    """In the TTGIR of a main loop, `ahead` steps are being loaded, and the wait is not for the product just started."""
    operations = re.findall(r"\b(?:ttng|ttg|tt)\.(\w*(?:load|store|copy|mma|wait|barrier|fence)\w*) ", loop)
    expected = ["async_wait", "fence_async_shared", "tmem_copy", "tmem_copy", "tc_gen5_mma_scaled", "wait_barrier"]
    assert operations == expected + ["async_copy_global_to_local"] * (4 if loads else 0)
    assert f"num = {ahead - 1} " in loop
    signalled = re.search(r"tc_gen5_mma_scaled.*, (%\w+)\[%\w+\] {is_async}", loop)[1]
    assert signalled != re.search(r"wait_barrier (%\w+)", loop)[1]


@pytest.mark.parametrize("case", cases_of(["gfx950"], BLOCK_SCALED_LAYERS[1:], ("gfx950", "mxfp4")), ids=name)
def test_every_gfx950_tile_uses_the_scaled_instruction(compiler, case):
    compiled = compiler(compile_tiles, case)
    assert {gemm.plan.tile.pairs for gemm, _ in compiled} == {16, 32, 64, 128}
    for gemm, _ in compiled:
        products = re.findall(r"v_mfma.*", gemm.assembly)
        assert products, gemm.plan
        for product in products:  # cbsz and blgp give the operands' types, and 4 is E2M1
            assert product.startswith("v_mfma_scale_f32")
            assert len(re.findall(r"(cbsz|blgp):4", product)) == (2 if case.activations == "mxfp4" else 1)
        assert re.search(r"vgpr_spill_count: +0\n", gemm.assembly), gemm.plan
        assert gemm.shared <= GPUS[case.gpu].shared_memory


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case("sm_80", **QWEN, activations="nvfp4:search", gemm="portable"), marks=pytest.mark.slow),
        pytest.param(Case("sm_86", **GPT_OSS, activations="fp8", dtype=torch.float16), marks=pytest.mark.slow),
        Case("sm_90", **QWEN, activations="fp8", gemm="portable"),
        pytest.param(Case("sm_100", **GPT_OSS, activations="bf16", gemm="portable"), marks=pytest.mark.slow),
        pytest.param(Case("sm_120", **GPT_OSS, activations="bf16", gemm="portable"), marks=pytest.mark.slow),
        Case("gfx950", **QWEN, activations="mxfp4", ranks=2, exchange=True),
    ],
    ids=name,
)
def test_portable_tiles_fit_each_gpu(compiler, case):
    gemms = gemms_of(compiler, case)
    assert {gemm.plan.tile.pairs for gemm in gemms} == {16, 64, 128}
    for gemm in gemms:
        assert "portable" in gemm.name
        assert re.search(r"mma\.|v_mfma", gemm.assembly)
        assert "griddepcontrol" not in gemm.assembly
        assert not sass.hazards(gemm.sass), gemm.plan


@pytest.mark.parametrize(
    ("gpu", "format"),
    [
        ("sm_90", TokenFormat("nvfp4", 7168, 8, scale_layout="interleaved")),
        ("sm_90", TokenFormat("fp8", 7168, 8)),
        ("sm_100", TokenFormat("mxfp8", 7168, 8, prequantized=True, scale_layout="interleaved")),
        ("sm_80", TokenFormat("bf16", 2880, 4)),
        ("gfx950", TokenFormat("mxfp4", 2880, 4, scale_layout="cdna4")),
    ],
    ids=lambda value: getattr(value, "format", value),
)
def test_wire_kernels_compile_with_wide_loads_and_no_spills(compiler, gpu, format):
    kernels = compiler(compile_wire, gpu, format)
    for name in ("pack", "send", "unpack", "return", "return by choice", "sum"):
        assert re.search(r"ld\.global\S*\.v4|load_dwordx4", kernels[name].assembly), name
        assert not sass.spills(sass.opcodes(kernels[name].sass))
    assert re.search(r"st\.global\S*\.v4|store_dwordx4", kernels["return"].assembly)
    if format.prequantized or format.format == "bf16":  # bytes pass through, with no quantizer compiled in
        assert not re.search(r"(mul|max|min|div|fma)\S*\.f32|cvt\S*\.f32", kernels["send"].assembly)
    if "handshake" in kernels:
        assert re.search(r"atom\S*\.sys\.release", kernels["handshake"].assembly)
        assert re.search(r"atom\S*\.sys\.acquire", kernels["handshake"].assembly)


@pytest.mark.parametrize(
    ("gpu", "activations", "most"), [("sm_100", "nvfp4", 12), ("sm_120", "nvfp4", 12), ("sm_90", "fp8", 12)]
)
def test_quantizing_takes_few_instructions_a_value(compiler, gpu, activations, most):
    binaries = compiler(compile_layer, Case(gpu, **QWEN | {"hidden": 7168}, activations=activations), [4096])
    quantizers = [binary for binary in binaries if binary.name in ("_dispatch_kernel", "_requantize_kernel")]
    assert len(quantizers) == 2
    for binary in quantizers:
        assert ("cvt.rn.satfinite.e2m1x2" in binary.assembly) == (activations == "nvfp4")
        assert per_value(binary) <= most


@pytest.mark.parametrize("gpu", ["sm_103", "sm_110", "sm_121"])
def test_the_other_blackwells_compile_a_token(compiler, gpu):
    gemms = gemms_of(compiler, Case(gpu, **QWEN, activations="nvfp4"), [1])
    assert ["mxf4nvf4.block_scale" in gemm.assembly for gemm in gemms] == [True, True]


def test_on_amd_weights_over_2_gib_get_a_kernel_of_their_own(compiler):
    assert compiler(offsets_after_a_small_layer, Case("gfx950", **QWEN, activations="bf16")) == [True, False]


def test_a_change_to_any_source_file_gives_new_kernels(compiler):
    case = Case("sm_80", 128, 128, 2, 1, "nvfp4", "bf16")
    first, again, changed = (compiler(cache_keys_of, case, digest) for digest in ("one", "one", "another"))
    assert first == again
    assert first and not first & changed
