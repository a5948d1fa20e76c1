"""A program that checks a form of the CPU's dot products without the processor that it is for.

assemble        prints the machine code of the form that Numba's settings select
imitate FORM    runs the form here, with each x86 instruction replaced by Intel's definition of it
"""

import sys

import numba
import numpy as np
from llvmlite import ir

from fp4_moe_kernels.backends.cpu import dots
from fp4_moe_kernels.backends.cpu.vectors import I8, I32, floats, ints, load_floats, store_floats

DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


@numba.njit
def block_product(codes, values, scratch, out):
    dots.store_values(scratch, 0, ints(load_floats(values, 0)))
    weights = dots.decode_block(codes, 0)
    store_floats(out, 0, floats(dots.dot(weights, scratch, 0) + dots.dot_times_256(weights, scratch, 0)))


def shuffle_bytes(builder, table, indices):
    """Within each 16 bytes. No index here has its top bit set."""
    result = table
    for lane in range(table.type.count):
        index = builder.zext(builder.and_(builder.extract_element(indices, I32(lane)), I8(15)), I32)
        byte = builder.extract_element(table, builder.add(index, I32(lane // 16 * 16)))
        result = builder.insert_element(result, byte, I32(lane))
    return result


def add_dots_of_four(builder, sums, unsigned, signed):
    lanes = sums.type.count
    narrow = ir.VectorType(I8, 4 * lanes)
    wide = ir.VectorType(I32, 4 * lanes)
    left = builder.zext(builder.bitcast(unsigned, narrow), wide)
    products = builder.mul(left, builder.sext(builder.bitcast(signed, narrow), wide))
    for byte in range(4):
        every_fourth = sums.type(list(range(byte, 4 * lanes, 4)))
        sums = builder.add(sums, builder.shuffle_vector(products, products, every_fourth))
    return sums


def imitate(builder, name, result, *arguments):
    return (shuffle_bytes if "pshuf" in name else add_dots_of_four)(builder, *arguments)


def check_products():
    generator = np.random.default_rng(0)
    for _ in range(100):
        codes = generator.integers(0, 16, (16, 16), dtype=np.uint8)  # [outputs, inputs]
        values = generator.integers(-128, 128, 16)
        words = (codes[:, ::2] | codes[:, 1::2] << 4).view(np.int32)
        out = np.empty(16, np.float32)
        block_product(words.T.copy().view(np.uint8).ravel(), values.astype(np.float32), np.empty(16, np.uint8), out)
        assert (out == (DOUBLED[codes] + dots.WEIGHT_OFFSET) @ values * 257).all()
    print("exact")


if __name__ == "__main__":
    if sys.argv[1] == "assemble":
        block_product.compile("void(uint8[::1], float32[::1], uint8[::1], float32[::1])")
        print(*block_product.inspect_asm().values())
    else:
        chosen = next(form for form in dots.FORMS if form.name == sys.argv[2])
        dots.active_form = lambda: chosen
        dots.call = imitate
        check_products()
