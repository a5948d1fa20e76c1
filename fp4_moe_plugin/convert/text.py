"""The text that a conversion calibrates on: the user's, or else the model's own."""

import hashlib
import math
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.convert.settings import Settings
from fp4_moe_plugin.display import progress
from fp4_moe_plugin.modeling.text import read_text

_VARIED = Path(__file__).with_name("varied.txt")
_VARIED_SHARE = 8  # windows of the main text for one of that
_TOKENS_FOR_SIZE = 4096  # if only --size needs text


class CalibrationText:
    """The user's file is read at once, so that a bad one is refused before any work. The model writes only if asked.

    identity: what decides the text, or None if the conversion needs none. notes: for the summary.
    """

    def __init__(self, source: Checkpoint, settings: Settings, device: torch.device) -> None:
        self.identity: str | None = None
        self.notes: list[str] = []
        if not settings.runs_the_model and settings.size is None:
            return
        text = None if settings.calibration is None else read_text(settings.calibration, settings.text_fields)
        from fp4_moe_plugin.modeling.tokenizer import Tokenizer  # Transformers takes seconds to import

        self._source = source
        self._device = device
        self._tokenizer = Tokenizer(source)
        self._adds_varied = settings.method == "gptq"
        asked = settings.calibration_tokens
        if text is None:
            self._own_tokens = asked if settings.runs_the_model else min(asked, _TOKENS_FOR_SIZE)
            self.identity = f"{self._own_tokens} tokens of its own"
            self.notes = [f"The model wrote up to {self._own_tokens:,} tokens of its own."]
            return
        windows = self._tokenizer.spread(text, asked)
        self.identity = hashlib.sha256(self._tokenizer.with_prefix(windows).numpy().data).hexdigest()
        self.notes = [f"{windows.numel():,} tokens were used, of {asked:,} asked for."]
        if windows.numel() < asked / 2:
            self.notes.append("That is little: give a longer text.")
        self.windows = self._completed(windows)
        self.notes += text.notes + self._tokenizer.notes

    def _completed(self, windows: Tensor) -> Tensor:
        """With the tokenizer's prefix. GPTQ also gets some code, maths, chat and other languages.

        GPTQ moves errors to where the text has no inputs. A little of all else keeps them from gathering there.
        """
        count, width = windows.shape
        if self._adds_varied and count >= _VARIED_SHARE:
            ids = self._tokenizer.first(read_text(_VARIED, ()), most=count // _VARIED_SHARE * width, least=1)
            varied = ids.repeat(2)[: math.ceil(len(ids) / width) * width].view(-1, width)
            self.notes.append(f"{varied.numel():,} tokens of varied text were added.")
            windows = torch.cat([windows, varied])
        return self._tokenizer.with_prefix(windows)

    @cached_property
    def windows(self) -> Tensor:
        """Its ids, [windows, tokens]."""
        from fp4_moe_plugin.convert.own_text import write_text

        with progress("Writing text", self._own_tokens) as advance:
            windows = write_text(self._source, self._tokenizer, self._own_tokens, self._device, advance)
        return self._completed(windows)
