"""Text as a model's tokens, cut into windows."""

import math
import re
from typing import Any

import torch
import transformers
from jinja2 import TemplateError
from torch import Tensor

from fp4_moe_plugin.checkpoint.config import text_config
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.errors import CheckpointError, InputError
from fp4_moe_plugin.modeling.text import Chat, Passage, Text

WINDOW = 512
FEWEST_TOKENS = 32
_CHARACTERS_PER_TOKEN = 16  # more than any real text takes on average
# Some templates print today's date, which would change the tokens every day.
_FIXED_DATE = "{% macro strftime_now(format) %}2025-01-01{% endmacro %}"
_ZERO_WIDTH_SPACE = "\u200b"
_FILES = ("tokenizer*", "*.tiktoken", "*.model", "vocab.*", "tekken.json")


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(path for pattern in _FILES for path in checkpoint.folder.glob(pattern))


class Tokenizer:
    """A model's tokenizer, for which the names of special tokens in the user's text stay text.

    prefix: the ids that begin every window. window: how many tokens of text follow them.
    notes: for the user, on where a chat template could not be used.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder = checkpoint.folder
        if not has_tokenizer(checkpoint):
            raise CheckpointError(f"{self._folder} has no tokenizer. Copy the model's tokenizer files there.")
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._folder, config=_config_for_tokenizer(checkpoint), trust_remote_code=False
            )
        except Exception as error:  # the tokenizers library raises no narrower type
            reason = str(error).strip().partition("\n")[0]
            raise CheckpointError(
                f"The tokenizer in {self._folder} cannot be loaded ({reason}). Restore the model's tokenizer files."
            ) from None
        begin = self._tokenizer.bos_token_id
        adds_begin = begin is not None and self._tokenizer("a").input_ids[:1] == [begin]
        self.prefix = [begin] if adds_begin else []
        settings = text_config(checkpoint.config)
        self.window = min(WINDOW, settings.get("max_position_embeddings") or WINDOW) - len(self.prefix)
        self._vocabulary_size = settings.get("vocab_size")
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._special_name = re.compile("|".join(map(re.escape, special)) or "(?!)")  # which matches nothing
        self.notes: list[str] = []

    def first(self, text: Text, most: int, least: int) -> Tensor:
        """int64 [tokens]: the text's first `most` ids, or all that it has. Fewer than `least` are refused."""
        joined = self._join(text, text.passages[:most])
        start = joined[: most * _CHARACTERS_PER_TOKEN]
        ids = self._encode(text, start)
        if len(ids) <= most and start != joined:
            ids = self._encode(text, joined)
        return self._checked(text, ids[:most], least)

    def spread(self, text: Text, most: int) -> Tensor:
        """int64 [windows, tokens]: up to `most` ids in all, drawn evenly from the whole text."""
        window = min(self.window, most)
        count = most // window
        piece = window * _CHARACTERS_PER_TOKEN
        step = max(1, len(text.passages) // most) if _has_chats(text) else 1  # a template is slow to apply
        joined = self._join(text, text.passages[::step])
        if len(joined) > count * piece:
            joined = "\n".join(joined[start : start + piece] for start in range(0, len(joined), len(joined) // count))
        ids = self._checked(text, self._encode(text, joined), FEWEST_TOKENS)
        if len(ids) < count * window:  # shorter windows, so that no last part of the text is left over
            count = math.ceil(len(ids) / window)
            window = len(ids) // count
        windows = ids[: len(ids) // window * window].view(-1, window)
        return windows[torch.linspace(0, len(windows) - 1, count).long()]

    def with_prefix(self, windows: Tensor) -> Tensor:
        """Ids [windows, tokens], with `prefix` put before each window, as the tokenizer would begin a text."""
        return torch.cat([windows.new_tensor(self.prefix).expand(len(windows), -1), windows], dim=1)

    def question(self, prompt: str) -> list[int]:
        """The ids after which the model would begin to answer: through its chat template, if it has one."""
        rendered = self._in_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        return self.prefix + self._tokenizer(rendered or f"{prompt}\n\n", add_special_tokens=False).input_ids

    def decode(self, ids: Tensor) -> str:
        return self._tokenizer.decode(ids.reshape(-1).tolist())

    def agrees_with(self, other: "Tokenizer", ids: Tensor) -> bool:
        """Whether both mean the same by these tokens, and give the same id to each token that both have."""
        ours = self._tokenizer.get_vocab()
        theirs = other._tokenizer.get_vocab()
        if any(ours[token] != theirs[token] for token in ours.keys() & theirs.keys()):
            return False
        used = ids.unique().tolist()
        return self._tokenizer.convert_ids_to_tokens(used) == other._tokenizer.convert_ids_to_tokens(used)

    def _checked(self, text: Text, ids: list[int], least: int) -> Tensor:
        if len(ids) < least:
            raise InputError(
                f"{text.path} is too short: it has {len(ids)} tokens, and {least} are needed. Give more text."
            )
        if self._vocabulary_size and max(ids) >= self._vocabulary_size:
            raise CheckpointError(
                f"The tokenizer in {self._folder} gives token {max(ids)}, and the model's vocabulary has only "
                f"{self._vocabulary_size}. Copy the model's own tokenizer files there."
            )
        return torch.tensor(ids)

    def _encode(self, text: Text, joined: str) -> list[int]:
        """The ids of `joined`, a part of `text`. Only a chat template may write special tokens."""
        as_text = not self._uses_template(text)
        return self._tokenizer(joined, add_special_tokens=False, split_special_tokens=as_text, verbose=False).input_ids

    def _uses_template(self, text: Text) -> bool:
        return bool(self._tokenizer.chat_template) and _has_chats(text)

    def _join(self, text: Text, passages: list[Passage]) -> str:
        if self._uses_template(text):
            parts = [self._render(part) if isinstance(part, Chat) else self._escaped(part) for part in passages]
            return "\n".join(parts)
        if _has_chats(text):
            self._note("The model has no chat template, so the chats were read as plain text.")
        return "\n".join("\n".join(part.texts) if isinstance(part, Chat) else part for part in passages)

    def _render(self, chat: Chat) -> str:
        """The chat through the model's template. What that leaves out, such as earlier reasoning, follows as text."""
        texts = self._escaped(chat.texts)
        rendered = self._in_template(self._escaped(chat.messages))
        if rendered is None:
            return "\n".join(texts)
        unshown = [text for text in texts if text.strip() not in rendered]
        return "\n".join([rendered, *unshown])

    def _in_template(self, messages: list[Any], **options: bool) -> str | None:
        """None if there is no template, or it refuses these messages."""
        if not self._tokenizer.chat_template:
            return None
        try:
            template = _FIXED_DATE + self._tokenizer.get_chat_template()
            rendered = self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
            rendered.encode()  # raises at half of a character
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            reason = str(error).partition("\n")[0]
            self._note(f"Chats that the chat template refuses ({reason}) were read as plain text.")
            return None
        return rendered.removeprefix(self._tokenizer.bos_token) if self.prefix else rendered  # each window gets one

    def _escaped(self, value: Any) -> Any:
        """A copy with a zero-width space in each name of a special token, which the tokenizer then takes for text."""
        if isinstance(value, str):
            return self._special_name.sub(lambda name: name[0][0] + _ZERO_WIDTH_SPACE + name[0][1:], value)
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return value

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _config_for_tokenizer(checkpoint: Checkpoint) -> Any:
    """A config that picks the tokenizer's class. Left to read config.json, the library refuses a byte-order mark."""
    kind = checkpoint.config.get("model_type")
    is_known = kind in transformers.CONFIG_MAPPING
    config = transformers.CONFIG_MAPPING[kind]() if is_known else transformers.PreTrainedConfig()
    config.name_or_path = checkpoint.folder
    config.update({key: checkpoint.config[key] for key in checkpoint.config.keys() & {"tokenizer_class", "model_name"}})
    return config


def _has_chats(text: Text) -> bool:
    return any(isinstance(passage, Chat) for passage in text.passages)
