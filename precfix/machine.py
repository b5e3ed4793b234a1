"""What is known of the machine that builds and runs engines."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Environment:
    """The machine that builds engines. `obstacle` says why it runs none."""

    machine: str | None = None
    module: str | None = None
    version: str | None = None
    gpu_present: bool = False
    gpu: str | None = None
    compute_capability: str | None = None
    cuda_driver: int | None = None
    cuda_library: str | None = None
    operators: Sequence[str] = ()  # of those that rewrites introduce, the ones that it takes
    dla_cores: int = 0
    board: str | None = None  # "xavier", "orin", ... on a Jetson
    builds: bool = False
    runs: bool = False
    obstacle: str | None = None

    @property
    def identity(self) -> tuple[object, ...]:
        """All that an engine's contents or results may depend on."""
        return self.machine, self.module, self.version, self.gpu, self.cuda_driver, self.runs
