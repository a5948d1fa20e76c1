"""Executes the PTX that Triton compiles for an NVIDIA GPU, in NumPy, on CPU tensors.

Read in this order:

    driver.py          stands in for Triton's CUDA driver, so that an ordinary launch arrives here
    ptx.py             parses a kernel
    grid.py            runs the programs of one launch, one warp at a time
    warp.py            registers, and where each thread stands
    instructions/      what each instruction does
    numbers.py         PTX's number types
    memory.py          global and shared memory
    barriers.py        barriers, and the asynchronous copies that they guard
    tensor_memory.py   sm_100's, and the work that waits for its tensor core
    stream.py          what a kernel may touch before `griddepcontrol.wait`

docs/testing.md says what it can and cannot show.
"""
