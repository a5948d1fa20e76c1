"""`fp4-moe bench`: the plugin beside vLLM's backends on a GPU, and beside llama.cpp on a CPU."""
