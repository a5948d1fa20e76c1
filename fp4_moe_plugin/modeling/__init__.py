"""The model inside Transformers. No code of a checkpoint's own is ever run."""
