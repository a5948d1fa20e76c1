"""The simulator itself: it gets plain Triton kernels right, and it notices when ours are broken."""

import itertools
import re

import pytest
import torch
import triton
import triton.language as tl

from fp4_moe_kernels import Fp4Experts, quantize
from fp4_moe_kernels.backends.selfcheck import KernelMismatchError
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
def product_kernel(a_ptr, b_ptr, out_ptr, K: tl.constexpr):
    row = tl.arange(0, 64)[:, None]
    column = tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        total = tl.dot(tl.load(a_ptr + row * K + k + column), tl.load(b_ptr + row * K + k + column).T, total)
    tl.store(out_ptr + row * 64 + column, total)


@triton.jit
def load_square(ptr, WIDTH: tl.constexpr):
    return tl.load(ptr + tl.arange(0, 128)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def scaled_product_kernel(a_ptr, a_scales_ptr, b_ptr, b_scales_ptr, out_ptr, TYPE: tl.constexpr, BLOCKS: tl.constexpr):
    BYTES: tl.constexpr = 64 if TYPE == "e2m1" else 128
    a = load_square(a_ptr, BYTES)
    b = load_square(b_ptr, BYTES)
    total = tl.dot_scaled(a, load_square(a_scales_ptr, BLOCKS), TYPE, b.T, load_square(b_scales_ptr, BLOCKS), TYPE)
    tl.store(out_ptr + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :], total)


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


def run_assembly(text, value=0, shift=0):
    """What the PTX leaves in $0, given `value` in $1."""
    install("sm_90")
    x = torch.full((128,), value, dtype=torch.uint32)
    out = torch.empty_like(x)
    assembly_kernel[(1,)](x, out, text, shift)
    return out[0].item()


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [*itertools.product(["sm_80", "sm_90"], [torch.bfloat16, torch.float16]), ("sm_89", torch.float8_e4m3fn)],
)
def test_a_plain_product(gpu, dtype):
    install(gpu)
    a, b = torch.randint(-8, 9, (2, 64, 320), generator=torch.Generator().manual_seed(0)).to(dtype)
    out = torch.empty(64, 64)
    kernel = product_kernel[(1,)](a, b, out, 320)
    assert ("wgmma" if gpu == "sm_90" else "mma.sync") in kernel.asm["ptx"]
    assert torch.equal(out, a.float() @ b.float().T)


@pytest.mark.parametrize("format", ["nvfp4_static", "mxfp4", "mxfp8"])
def test_a_plain_block_scaled_product(format):
    install("sm_120")
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 128, 128, generator=generator) * torch.rand(2, 128, 4, generator=generator).repeat_interleave(
        32, 2
    )
    a, b = (quantize(matrix, format, backend="torch") for matrix in x)
    scale_type = torch.float8_e4m3fn if format == "nvfp4_static" else torch.uint8
    element = "e4m3" if format == "mxfp8" else "e2m1"
    out = torch.empty(128, 128)
    kernel = scaled_product_kernel[(1,)](
        a.data, a.scales.view(scale_type), b.data, b.scales.view(scale_type), out, element, a.scales.shape[1]
    )
    assert "block_scale" in kernel.asm["ptx"]
    torch.testing.assert_close(out, a.dequantize() @ b.dequantize().T)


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
    ("gpu", "capability", "kernel"), [("sm_80", 80, "mma"), ("sm_90", 90, "hopper"), ("sm_120", 120, "blackwell")]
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
    weights = make_weights("nvfp4", 8, 640, 128)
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


@pytest.mark.parametrize(("gemm", "activations"), [("hopper", "fp8"), ("hopper", "bf16"), ("blackwell", "nvfp4")])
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
