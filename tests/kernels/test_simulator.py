"""The simulator itself: it gets plain Triton kernels right, and it notices when ours are broken."""

import re

import pytest
import torch
import triton
import triton.language as tl

from fp4_moe_kernels import Fp4Experts, quantize
from fp4_moe_kernels.backends.selfcheck import KernelMismatchError
from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.target import Target, target_of
from support import oracle
from support.cases import make_batch, make_weights, poisoned_memory
from support.simulator.driver import install
from support.simulator.errors import KernelFaultError, UnsupportedError
from support.simulator.grid import WarpOrder
from support.subjects import Builder

pytestmark = pytest.mark.simulated
CPU = torch.device("cpu")
WAIT = "griddepcontrol.wait;"


@triton.jit
def product_kernel(a_ptr, b_ptr, out_ptr, K: tl.constexpr, ROWS: tl.constexpr):
    row = tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, 64)[None, :]
    total = tl.zeros((ROWS, ROWS), tl.float32)
    for k in range(0, K, 64):
        total = tl.dot(tl.load(a_ptr + row * K + k + column), tl.load(b_ptr + row * K + k + column).T, total)
    tl.store(out_ptr + row * ROWS + row.T, total)


@triton.jit
def load_step(ptr, step, ROWS: tl.constexpr, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr = False):
    """From a matrix of four steps, each WIDTH wide."""
    if INTERLEAVED:
        tiles = tl.load(ptr + step * ROWS * WIDTH + tl.arange(0, ROWS * WIDTH)[None, :])
        return tiles.reshape(1, WIDTH // 4, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(ROWS, WIDTH)
    else:
        return tl.load(ptr + (tl.arange(0, ROWS)[:, None] * 4 + step) * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def scaled_product_kernel(a, b, out_ptr, ROWS: tl.constexpr, BLOCKS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """[128, 512] by [ROWS, 512]. Each is (codes, scales), and codes of type uint8 are FP4."""
    A_TYPE: tl.constexpr = "e4m3" if a[0].dtype.element_ty.is_fp8() else "e2m1"
    B_TYPE: tl.constexpr = "e4m3" if b[0].dtype.element_ty.is_fp8() else "e2m1"
    total = tl.zeros((128, ROWS), tl.float32)
    for step in range(4):
        a_codes = load_step(a[0], step, 128, 64 if A_TYPE == "e2m1" else 128)
        b_codes = load_step(b[0], step, ROWS, 64 if B_TYPE == "e2m1" else 128)
        a_scales = load_step(a[1], step, 128, BLOCKS, INTERLEAVED)
        b_scales = load_step(b[1], step, ROWS, BLOCKS, INTERLEAVED)
        total = tl.dot_scaled(a_codes, a_scales, A_TYPE, b_codes.T, b_scales, B_TYPE, total)
    tl.store(out_ptr + tl.arange(0, 128)[:, None] * ROWS + tl.arange(0, ROWS)[None, :], total)


@triton.jit
def scan_kernel(x_ptr, sums_ptr, counts_ptr, largest_ptr):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    x = tl.load(x_ptr + at)
    tl.store(sums_ptr + at, tl.cumsum(x // 3 - x % 5))
    tl.store(largest_ptr + tl.program_id(0), tl.max(x))
    tl.atomic_add(counts_ptr + (x & 31), 1, sem="relaxed")


@triton.jit
def assembly_kernel(x_ptr, out_ptr, TEXT: tl.constexpr, SHIFT: tl.constexpr = 0):
    at = tl.arange(0, 128)
    tl.store(out_ptr + at, tl.inline_asm_elementwise(TEXT, "=r,r", [tl.load(x_ptr + at + SHIFT)], tl.uint32, False, 1))


@triton.jit
def store_after_kernel(out_ptr, TEXT: tl.constexpr):
    tl.store(out_ptr, tl.inline_asm_elementwise(TEXT + " mov.b32 $0, 1;", "=r", [], tl.int32, False, 1))


def with_fences(name, text):
    """Triton 3.6 puts no fence between its asynchronous copies and `tcgen05`. The PTX manual asks for one."""
    return re.sub(r"cp\.async\.wait_group[^;]*;", r"\g<0> fence.proxy.async;", text)


def run_assembly(text, value=0, shift=0):
    """What the PTX leaves in $0, given `value` in $1."""
    install("sm_90")
    x = torch.full((128,), value, dtype=torch.uint32)
    out = torch.empty_like(x)
    assembly_kernel[(1,)](x, out, text, shift)
    return out[0].item()


@pytest.mark.parametrize(
    ("gpu", "dtype", "rows", "opcode"),
    [
        ("sm_80", torch.bfloat16, 64, "mma.sync"),
        ("sm_80", torch.float16, 64, "mma.sync"),
        ("sm_89", torch.float8_e4m3fn, 64, "mma.sync"),
        ("sm_90", torch.bfloat16, 64, "wgmma"),
        ("sm_90", torch.float16, 64, "wgmma"),
        ("sm_100", torch.bfloat16, 64, "tcgen05.mma"),
        ("sm_100", torch.float16, 128, "tcgen05.mma"),
        ("sm_100", torch.float8_e4m3fn, 128, "tcgen05.mma"),
    ],
)
def test_a_plain_product(gpu, dtype, rows, opcode):
    install(gpu).edit = with_fences
    a, b = torch.randint(-8, 9, (2, rows, 320), generator=torch.Generator().manual_seed(0)).to(dtype)
    out = torch.empty(rows, rows)
    kernel = product_kernel[(1,)](a, b, out, 320, rows)
    assert opcode in kernel.asm["ptx"]
    assert torch.equal(out, a.float() @ b.float().T)


def check_scaled_product(left_format, right_format, rows=128, interleaved=False):
    """Returns the PTX."""
    generator = torch.Generator().manual_seed(0)
    operands = []
    values = []
    for format, count in ((left_format, 128), (right_format, rows)):
        sizes = torch.rand(count, 16, generator=generator).repeat_interleave(32, 1)
        matrix = quantize(torch.randn(count, 512, generator=generator) * sizes, format, backend="torch")
        scales = matrix.scales
        if interleaved:
            scales = ScaleLayout("interleaved", scales.shape[1]).arrange(scales)
        codes = matrix.data.view(torch.float8_e4m3fn) if format == "mxfp8" else matrix.data
        operands.append((codes, scales.view(torch.float8_e4m3fn) if format == "nvfp4_static" else scales))
        values.append(matrix.dequantize())
    out = torch.empty(128, rows)
    kernel = scaled_product_kernel[(1,)](*operands, out, rows, matrix.scales.shape[1] // 4, interleaved)
    torch.testing.assert_close(out, values[0] @ values[1].T)
    return kernel.asm["ptx"]


@pytest.mark.parametrize("format", ["nvfp4_static", "mxfp4", "mxfp8"])
def test_a_plain_block_scaled_product(format):
    install("sm_120")
    assert "block_scale" in check_scaled_product(format, format)


@pytest.mark.parametrize(("rows", "interleaved"), [(16, False), (128, True)])
@pytest.mark.parametrize("formats", [("nvfp4_static", "nvfp4_static"), ("mxfp4", "mxfp4"), ("mxfp4", "mxfp8")], ids=str)
def test_a_plain_block_scaled_product_in_tensor_memory(formats, rows, interleaved):
    """Interleaved scales get there by `tcgen05.cp`, and others through registers."""
    driver = install("sm_100")
    driver.edit = with_fences
    for driver.order in WarpOrder:
        text = check_scaled_product(*formats, rows, interleaved)
    assert re.search(r"tcgen05\.mma\S+block_scale", text)
    assert ("tcgen05.cp" in text) == interleaved


def without(pattern, which=slice(None)):
    """An edit that drops these of the instructions that match. A wait on an mbarrier then succeeds at once."""

    def edit(text):
        found = list(re.finditer(rf"(@!?%\w+ )?{pattern}[^;]*;", text))[which]
        assert found
        for match in reversed(found):
            stand_in = "mov.pred complete, 1;" if "try_wait" in match[0] else ""
            text = text[: match.start()] + stand_in + text[match.end() :]
        return text

    return edit


@pytest.mark.parametrize(
    ("pattern", "which", "message"),
    [
        (r"mbarrier\.try_wait", slice(-1, None), "freed while the tensor core still works"),
        (r"fence\.proxy", slice(None), "not fenced, or is being written"),
        (r"tcgen05\.wait::ld", slice(None), "not close"),
        (r"tcgen05\.commit", slice(None), "deadlock"),
        (r"tcgen05\.dealloc", slice(None), "without freeing its tensor memory"),
        (r"tcgen05\.cp", slice(-1, None), "not close"),
    ],
)
def test_a_plain_product_in_tensor_memory_needs_each_step(pattern, which, message):
    install("sm_100").edit = lambda name, text: without(pattern, which)(with_fences(name, text))
    with pytest.raises((KernelFaultError, AssertionError), match=message):
        check_scaled_product("nvfp4_static", "nvfp4_static", interleaved=True)


@pytest.mark.parametrize("order", WarpOrder)
def test_plain_scans_reductions_and_atomics(order):
    install("sm_90").order = order
    x = torch.randint(-999, 999, (3, 512), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    sums = torch.empty_like(x)
    counts = torch.zeros(32, dtype=torch.int32)
    largest = torch.empty(3, dtype=torch.int32)
    scan_kernel[(3,)](x, sums, counts, largest)
    assert torch.equal(sums, (x.div(3, rounding_mode="trunc") - x.fmod(5)).cumsum(1))
    assert torch.equal(counts, (x & 31).flatten().bincount())
    assert torch.equal(largest, x.amax(1))


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("prmt.b32 $0, $1, 0x77665544, 0xB870;", 0x83221100, 0xFF007700),
        ("lop3.b32 $0, $1, 0xCC, 0xAA, 0x1B;", 0xF0, 0xFFFFFF1B),
        ("bfe.s32 $0, $1, 4, 8;", 0x12345F6, 0x5F),
        ("bfe.s32 $0, $1, 4, 4;", 0x12345E6, 0xFFFFFFFE),
        ("bfi.b32 $0, 0x1AB, $1, 8, 8;", 0x12345678, 0x1234AB78),
        ("shf.l.wrap.b32 $0, $1, 0xABCD, 40;", 0x12345678, 0xABCD12),
        ("shr.s32 $0, $1, 40;", 0x80000000, 0xFFFFFFFF),
        ("mul.hi.s32 $0, $1, -4;", 0x40000001, 0xFFFFFFFE),
        ("popc.b32 $0, $1;", 0x80000701, 5),
        ("{ .reg .pred p; setp.lt.u32 p, %laneid, $1; vote.sync.ballot.b32 $0, p, -1; }", 9, 0x1FF),
        ("{ T: .branchtargets A, B; mov.b32 $0, 1; brx.idx $1, T; A: add.s32 $0, $0, 2; B: add.s32 $0, $0, 4; }", 1, 5),
        ("cvt.rzi.s32.f32 $0, $1;", 0x7F000000, 0x7FFFFFFF),
        ("cvt.rn.bf16x2.f32 $0, $1, 0f3F818000;", 0x3F808000, 0x3F803F82),  # both are ties
        ("fma.rn.f32 $0, $1, $1, 0fBF800002;", 0x3F800001, 0x28800000),  # 2^-46, lost if the product is rounded
        ("max.relu.s32 $0, $1, -3;", 0xFFFFFFFE, 0),
        (  # 2.5 and 0.75 are ties, -9 saturates, and -0.1 keeps its sign
            "{ .reg .b8 a, b; cvt.rn.satfinite.e2m1x2.f32 a, $1, 0f3F400000;"
            "cvt.rn.satfinite.e2m1x2.f32 b, 0fC1100000, 0fBDCCCCCD; mov.b32 $0, {a, b, a, a}; }",
            0x40200000,
            0x4242F842,
        ),
        ("mul.ftz.f32 $0, $1, 0f3F000000;", 0x00800000, 0),
        ("min.xorsign.abs.f32 $0, $1, 0f40000000;", 0xC0400000, 0xC0000000),
    ],
)
def test_instructions_against_worked_examples(text, value, expected):
    assert run_assembly(text, value) == expected


@pytest.mark.parametrize("opcode", ["brev.b32", "cvt.rz.f32.s32"])
def test_an_unknown_instruction_or_modifier_is_refused(opcode):
    with pytest.raises(UnsupportedError, match=f"assembly_kernel uses {opcode}"):
        run_assembly(f"{opcode} $0, $1;")


@pytest.mark.parametrize(
    ("text", "shift", "message"),
    [
        ("mov.b32 $0, $1;", 1, "out of bounds: bytes 388 to 516 of argument 0, which has 512"),
        ("mov.b32 $0, $1;", -1, "out of bounds: bytes -4 to 124 of argument 0"),
        ("ld.shared.b32 $0, [1024];", 0, "out of bounds: bytes 0 to 4 of shared memory"),
        ("ld.shared.b32 $0, [1026];", 0, "misaligned"),
        ("bar.sync 1, 160; mov.b32 $0, $1;", 0, "deadlock"),
    ],
)
def test_faults_are_reported(text, shift, message):
    with pytest.raises(KernelFaultError, match=message):
        run_assembly(text, shift=shift)


@pytest.mark.parametrize(
    ("gpu", "capability", "kernel"),
    [("sm_80", 80, "mma"), ("sm_90", 90, "hopper"), ("sm_100", 100, "tcgen05"), ("sm_120", 120, "blackwell")],
)
def test_the_triton_backend_takes_its_target_from_the_active_driver(gpu, capability, kernel):
    install(gpu, processors=3)
    assert target_of(CPU, "triton") == Target(True, capability, 3)
    assert not target_of(CPU).is_gpu
    assert not target_of(torch.device("meta"), "triton").is_gpu
    weights = make_weights()
    batch = make_batch(weights, 3)
    experts = Fp4Experts(weights, "nvfp4", backend="triton")
    assert experts.kernel == kernel
    oracle.assert_rows_close(experts(*batch), oracle.moe(weights, "nvfp4", *batch), 0.08)


def test_the_triton_backend_with_no_driver_is_explained():
    triton.runtime.driver.set_active(None)
    with pytest.raises(ValueError, match="The triton backend needs a GPU"):
        Fp4Experts(make_weights(), backend="triton")


def failures(gemm, activations, kernel, edit, tokens=5):
    """By warp order, the error that a small layer gives once `edit` has changed the PTX of `kernel`."""
    weights = make_weights("nvfp4", 8, 1536 if gemm == "tcgen05" else 640, 128)  # more steps than stages
    subject = Builder(gemm, CPU)(weights, activations)
    driver = triton.runtime.driver.active
    driver.edit = lambda name, text: edit(text) if kernel in name else text
    x, gates, ids = make_batch(weights, tokens)
    ids[5:] = -1  # a large batch is only there to be sorted
    errors = {}
    for driver.order in WarpOrder:
        try:
            with poisoned_memory():
                subject(x.clone(), gates.clone(), ids.clone())
        except (KernelMismatchError, KernelFaultError) as error:
            errors[driver.order] = str(error)
    return errors


@pytest.mark.parametrize(
    ("gemm", "activations"), [("hopper", "fp8"), ("hopper", "bf16"), ("blackwell", "nvfp4"), ("tcgen05", "nvfp4")]
)
def test_an_edit_that_does_no_harm_is_not_blamed(gemm, activations):
    assert not failures(gemm, activations, "kernel", lambda text: text + "\n")


@pytest.mark.parametrize(
    ("guarded", "order"),
    [
        pytest.param("wgmma", WarpOrder.FIRST_AHEAD, id="the product reads a stage that is not loaded"),
        pytest.param("cp.async", WarpOrder.LAST_AHEAD, id="the loader overwrites a stage that is not read"),
    ],
)
def test_a_dropped_wait_in_hoppers_ring_fails(guarded, order):
    def drop(wait):
        following = re.compile(r"wgmma|cp\.async").search(wait.string, wait.end())
        return f"mov.pred {wait['result']}, 1;" if following[0] == guarded else wait[0]

    waits = re.compile(r"mbarrier\.try_wait\S+ (?P<result>\w+),[^;]*;")
    assert order in failures("hopper", "fp8", "gemm", lambda text: waits.sub(drop, text))


@pytest.mark.parametrize("dropped", [r"bar\.sync\s+0;", r"cp\.async\.wait_group\s+\d+;"])
def test_dropped_barriers_in_a_pipelined_loop_fail(dropped):
    assert failures("blackwell", "nvfp4", "gemm", lambda text: re.sub(dropped, "", text))


@pytest.mark.parametrize(
    ("pattern", "which"),
    [
        pytest.param(r"mbarrier\.try_wait", slice(1), id="a stage is loaded while the last product reads it"),
        pytest.param(r"mbarrier\.try_wait", slice(-1, None), id="the sums are read before the last product"),
        pytest.param(r"cp\.async\.wait_group", slice(None), id="the product reads a stage that is not loaded"),
        pytest.param(r"fence\.proxy", slice(None), id="the tensor core cannot see what was loaded"),
        pytest.param(r"tcgen05\.wait::st", slice(None), id="the sums are not zero yet"),
    ],
)
def test_a_dropped_wait_in_sm_100s_pipeline_fails(pattern, which):
    assert len(failures("tcgen05", "nvfp4", "gemm", without(pattern, which), tokens=1)) == 2


@pytest.mark.parametrize(
    ("activations", "right", "wrong"), [("fp8", "0x77777777", "0x77777776"), ("bf16", "0x81C081C0", "0x81C08180")]
)
def test_one_wrong_bit_in_an_unpacking_mask_fails(activations, right, wrong):
    errors = failures("hopper", activations, "gemm", lambda text: text.replace(right, wrong))
    assert len(errors) == 2
    assert all("first half of the layer is off" in error for error in errors.values())


@pytest.mark.parametrize(
    ("gemm", "kernel", "tokens"),
    [
        ("hopper", "dispatch", 5),
        ("hopper", "gemm", 1),
        ("hopper", "gemm", 5),
        ("hopper", "requantize", 5),
        ("hopper", "combine", 5),
        ("blackwell", "gemm", 5),
        ("tcgen05", "gemm", 1),
        pytest.param("hopper", "place_pairs", 2100, marks=pytest.mark.slow),
    ],
)
def test_each_kernel_needs_its_wait_for_the_previous_one(gemm, kernel, tokens):
    def wait_last(text):
        return text.replace(WAIT, "").replace("griddepcontrol.launch_dependents;", "").replace("ret;", f"{WAIT} ret;")

    errors = failures(gemm, "fp8" if gemm == "hopper" else "nvfp4", kernel, wait_last, tokens)
    assert len(errors) == 2
    assert all("is read before griddepcontrol.wait" in error for error in errors.values())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "argument 0 is written before"),
        (f"griddepcontrol.launch_dependents; {WAIT}", "the next kernel is let in before"),
        ("exit;", "no program had executed"),
    ],
)
def test_the_other_rules_of_dependent_launch(text, message):
    install("sm_90")
    out = torch.zeros(1, dtype=torch.int32)
    store_after_kernel[(1,)](out, WAIT, launch_pdl=True)
    assert out.item() == 1
    with pytest.raises(KernelFaultError, match=message):
        store_after_kernel[(1,)](out, text, launch_pdl=True)
