"""The conventions of each program that writes FP4 checkpoints."""
