"""A description of the machine that builds and runs engines."""

from dataclasses import dataclass

from precfix.targets.platforms import RTX, Platform


@dataclass(frozen=True)
class Environment:
    """The machine that builds engines. If it cannot run them, `obstacle` says why."""

    machine: str | None = None
    module: str | None = None
    version: str | None = None
    gpu_present: bool = False
    gpu: str | None = None
    compute_capability: str | None = None
    cuda_driver: int | None = None
    cuda_library: str | None = None
    dla_cores: int = 0
    board: str | None = None  # "xavier", "orin", ... on a Jetson
    board_model: str | None = None
    jetpack: str | None = None
    l4t: str | None = None
    power_mode: str | None = None  # nvpmodel's on a Jetson, or else the GPU's power limit
    clocks: str | None = None  # the current clock limits
    host: str | None = None  # as given to ssh; None for this machine
    builds: bool = False
    runs: bool = False
    obstacle: str | None = None

    @property
    def release(self) -> str:
        """The name and version of TensorRT, such as "TensorRT 10.3.0"."""
        product = "TensorRT-RTX" if self.module == "tensorrt_rtx" else "TensorRT"
        return f"{product} {self.version}" if self.version else product

    @property
    def is_jetson(self) -> bool:
        return bool(self.board or self.l4t)

    @property
    def platform(self) -> Platform:
        if self.module == "tensorrt_rtx":
            return Platform(RTX)
        release = self.version and ".".join(self.version.split(".")[:2])
        return Platform(release, self.jetpack if release else None)

    @property
    def identity(self) -> tuple[object, ...]:
        """Everything that an engine's contents or results may depend on."""
        software = self.module, self.version, self.cuda_driver, self.runs
        return self.host, self.machine, self.gpu, self.power_mode, self.clocks, *software
