"""The plugin inside SGLang. It never imports vLLM."""

NAME = "fp4_moe"


def register() -> None:
    """The `sglang.srt.plugins` entry point. Every SGLang process calls it, with or without the flag."""
    from fp4_moe_plugin.serving.sglang.hooks import install

    install()
