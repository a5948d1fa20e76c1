"""Reading checkpoints. Every dialect ends in one `ExpertWeights`; the kernels never learn who wrote it."""
