"""One small file for each model that vLLM or Transformers mishandles."""
