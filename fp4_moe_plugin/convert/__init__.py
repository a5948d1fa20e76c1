"""`fp4-moe convert`: the experts of a checkpoint to four bits, streamed."""
