"""The grouped GEMM of each target: its main loop, its weight encoding and its choice of tiles."""
