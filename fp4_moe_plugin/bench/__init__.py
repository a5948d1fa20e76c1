"""`fp4-moe bench`: the plugin beside vLLM, both built and called through vLLM's MoE layer."""
