"""The implementations of the MoE layer, and the self-check that holds them against the reference."""
