"""The plugin's options and the values that each takes: the one list that both the server and `--help` read.

It imports nothing, since PyTorch would make `--help` take seconds. A test holds it against what the kernels have.
"""

AUTO = "auto"  # every option's default

# By option, its other values and what each means.
OPTIONS = {
    "activations": {
        "nvfp4": "FP4 with a global scale for each token; needs no calibration",
        "nvfp4_static": "FP4 with the checkpoint's input scales",
        "mxfp4": "FP4 with a power-of-two scale for each 32 values",
        "mxfp8": "FP8 with a power-of-two scale for each 32 values",
        "fp8": "FP8 with one scale for each token",
        "bf16": "unquantized, in the model's 16-bit type",
    },
    "backend": {
        "triton": "the GPU kernels",
        "cpu": "the CPU kernels",
        "torch": "the slow reference",
    },
    "gemm": {
        "mma": "the GEMM for any NVIDIA GPU, in place of Hopper's or Blackwell's own",
        "portable": "the GEMM for any GPU at all",
    },
    "dispatch": {"one_sided": "write tokens straight into the other ranks' memory"},
}

# Options whose values cannot be listed: what stands for the value, and what it means.
OPEN_OPTIONS = {
    "tiles": {"FILE": "tuned tiles, as fp4-moe bench --tune FILE writes them"},
    "host_layers": {"N": "keep the experts of the first N MoE layers in RAM, and run them on the CPU"},
}

# The rules that may follow an activation format after a colon, with the default first.
SCALE_RULES = {
    "nvfp4": ("max", "4/6", "search"),
    "nvfp4_static": ("max", "4/6", "search"),
    "mxfp4": ("rceil", "floor", "even"),
    "mxfp8": ("rceil", "floor"),
}
