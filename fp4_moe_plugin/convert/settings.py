"""What a conversion was asked to do."""

from dataclasses import dataclass
from pathlib import Path

from fp4_moe_kernels.formats.spec import FORMATS, Format
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.checkpoint.patterns import matches
from fp4_moe_plugin.convert.allocation import Precision
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.rounding.search import ROUNDING_FORMATS


@dataclass(frozen=True)
class Settings:
    """The options of `fp4-moe convert`.

    asked_activations: the format that the user chose for the experts' inputs, or "auto".
    size: the most bytes that the result's weight files may have, or None to make every layer of experts FP4.
    """

    format: str
    method: str
    dialect: str
    ignore: tuple[str, ...] = ()
    calibration: Path | None = None
    calibration_tokens: int = 0
    text_fields: tuple[str, ...] = ()
    asked_activations: str = "auto"
    size: int | None = None

    def __post_init__(self) -> None:
        if self.dialect == "modelopt" and self.format != "nvfp4":
            raise InputError("The modelopt dialect holds NVFP4 only. Use --format nvfp4, or leave out --dialect.")
        if self.size is not None and self.dialect != "compressed-tensors":
            raise InputError(
                f"--size mixes formats, which the {self.dialect} dialect is not written with. Drop one of them."
            )
        if self.text_fields and self.calibration is None:
            raise InputError("--text-field chooses among the fields of a text file. Give --calibration FILE too.")
        if self.activations not in FORMATS:
            raise InputError(
                f"A checkpoint cannot declare {self.activations!r} activations. Use one of: {', '.join(FORMATS)}. "
                "A scale rule is chosen when serving."
            )
        if self.activations == "nvfp4_static" and not self.has_input_scales:
            raise InputError("nvfp4_static needs input scales. Give --calibration FILE, with --format nvfp4.")
        if self.calibration is not None and not self.runs_the_model and self.size is None:
            raise InputError(
                f"{self.method} to {self.format} with {self.activations} activations has no use for text. "
                "Leave out --calibration, or use --method gptq."
            )

    @property
    def activations(self) -> str:
        """The activation format that the result declares."""
        if self.asked_activations != "auto":
            return self.asked_activations
        return "nvfp4" if self.calibration is not None and self.format == "nvfp4" else "bf16"

    def format_of(self, precision: Precision) -> Format:
        """What weights of this precision are rounded with."""
        return FORMATS["fp8"] if precision == "fp8" else ROUNDING_FORMATS[self.format]

    @property
    def runs_the_model(self) -> bool:
        """Whether rounding needs the inputs of the layers."""
        return self.method == "gptq" or self.has_input_scales

    @property
    def has_input_scales(self) -> bool:
        """Whether input scales are written. Only then does the standard config declare NVFP4 activations."""
        return self.calibration is not None and self.format == "nvfp4" and self.activations.startswith("nvfp4")


def choose_layers(layers: list[StoredLayer], ignore: tuple[str, ...], others: list[str]) -> list[StoredLayer]:
    """The layers to convert. `others` are the names of the tensors that stay as they are in any case.

    A draft model's layers stay too: vLLM builds several families' drafts unquantized, whatever the config says.
    """
    chosen = []
    used = set()
    for layer in layers:
        modules = {tensor.name.removesuffix(f".{name.suffix}") for name, tensor in layer.entries}
        ignored = set()
        for pattern in ignore:
            covers_layer = matches(pattern, layer.layout.name)
            covered = {module for module in modules if covers_layer or matches(pattern, module)}
            if covered:
                ignored |= covered
                used.add(pattern)
        if ignored and ignored != modules:
            raise InputError(
                f"--ignore covers {min(ignored)} but not {min(modules - ignored)}. "
                f"A layer's experts share one format, so ignore all of {layer.layout.name} or none."
            )
        if not ignored and not layer.is_draft:
            chosen.append(layer)
    other_modules = [name.rpartition(".")[0] for name in others] + ["lm_head"]  # a tied head has no tensor
    for pattern in ignore:
        if pattern not in used and not any(matches(pattern, module) for module in other_modules):
            raise InputError(
                f"--ignore {pattern!r} matches nothing. Expert layers are named like {layers[0].layout.name}."
            )
    if not chosen:
        raise InputError("--ignore covers every expert, which leaves nothing to convert.")
    return chosen
