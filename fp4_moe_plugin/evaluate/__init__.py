"""`fp4-moe eval`: how far a quantized model is from its reference."""
