"""The plugin's lines in SGLang's log."""

import functools
import logging


@functools.cache
def info_once(message: str) -> None:
    logging.getLogger("sglang.fp4_moe").info("fp4_moe: %s", message)
