"""How ranks divide the work: data, tensor, pipeline, context and expert parallelism."""

import dataclasses
import math

from nemo_distill.arithmetic import round_up


@dataclasses.dataclass(frozen=True)
class Layout:
    accelerator: str
    nodes: int = 1
    devices: int = 1
    tensor: int = 1
    pipeline: int = 1
    virtual_pipeline: int | None = None
    context: int = 1
    expert: int = 1
    sequence: bool = False

    @property
    def ranks(self) -> int:
        return self.nodes * self.devices

    @property
    def least_ranks(self) -> int:
        """Experts are spread over the ranks that context and data parallelism use."""
        return self.tensor * self.pipeline * math.lcm(self.context, self.expert)

    @property
    def data(self) -> int:
        return self.ranks // (self.tensor * self.pipeline * self.context)

    @property
    def stages(self) -> int:
        return self.pipeline * (self.virtual_pipeline or 1)

    @property
    def length_multiple(self) -> int:
        return (2 * self.context if self.context > 1 else 1) * (self.tensor if self.sequence else 1)

    def regrouped(self, tensor: int, expert: int) -> "Layout":
        """A teacher's own layout on these ranks and stages. `tensor` is a multiple of this one's.

        Its tensor ranks take the place of context ranks first, and then of data-parallel ones.
        """
        context = self.context // math.gcd(self.context, tensor // self.tensor)
        return dataclasses.replace(
            self, tensor=tensor, virtual_pipeline=None, context=context, expert=expert, sequence=tensor > 1
        )

    def padded_vocabulary(self, rows: int) -> int:
        """Each tensor rank's rows are a multiple of 64, as the fastest matrix products need."""
        return round_up(rows, 64 * self.tensor)

    def layers_by_stage(self, layers: int) -> list[int]:
        """The last stage also has the head, so the remainder goes to the first."""
        return [layers // self.stages + (stage < layers % self.stages) for stage in range(self.stages)]

    @property
    def splits(self) -> str:
        names = ("data", "tensor", "pipeline", "virtual_pipeline", "context", "expert")
        return ", ".join(f"{name} {size}" for name in names if (size := getattr(self, name) or 1) > 1)

    @property
    def short(self) -> str:
        sizes = self.data, self.tensor, self.pipeline, self.virtual_pipeline or 1, self.context, self.expert
        named = zip(("DP", "TP", "PP", "VPP", "CP", "EP"), sizes, strict=True)
        return " ".join(f"{name}{size}" for name, size in named if size > 1) or "one rank"

    @property
    def where(self) -> str:
        ranks = f"{self.ranks} {self.accelerator.upper()} {'ranks' if self.ranks > 1 else 'rank'}"
        return ranks + (f" on {self.nodes} nodes" if self.nodes > 1 else "")

    def __str__(self) -> str:
        return self.where + (f" ({self.splits})" if self.splits else "")
