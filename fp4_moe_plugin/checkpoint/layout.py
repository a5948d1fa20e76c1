"""The sizes and names that one MoE layer should have."""

from dataclasses import dataclass

from fp4_moe_kernels.formats.spec import FORMATS

PROJECTIONS = ("gate", "up", "down")


@dataclass(frozen=True)
class LayerLayout:
    """A whole layer, as the checkpoint should hold it. `spelling` has its names for gate, up and down."""

    name: str
    num_experts: int
    hidden: int
    intermediate: int
    gated: bool = True
    spelling: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    biased: bool = False  # whether biases are required; any that come are used

    @property
    def projections(self) -> tuple[str, ...]:
        return PROJECTIONS if self.gated else ("up", "down")

    @property
    def nvfp4_bytes(self) -> int:
        """Of all its codes and block scales."""
        values = self.num_experts * len(self.projections) * self.hidden * self.intermediate
        return values // 2 + values // FORMATS["nvfp4"].block

    def sizes(self, projection: str) -> tuple[int, int]:
        """The (outputs, inputs) of one expert's matrix."""
        if projection == "down":
            return self.hidden, self.intermediate
        return self.intermediate, self.hidden

    def label(self, projection: str, expert: int, suffix: str) -> str:
        """A tensor's name, for messages. A spare copy of an expert goes by the original's number."""
        stored = self.spelling[PROJECTIONS.index(projection)]
        return f"{self.name}.{expert % self.num_experts}.{stored}.{suffix}"
