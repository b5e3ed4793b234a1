"""The TensorRT release that a plan is made for, and what that release supports."""

import re
from dataclasses import dataclass

Release = tuple[int, int]
OLDEST, NEWEST = (8, 2), (11, 0)
RTX = "rtx"

# The TensorRT release of each JetPack. It applies until the next entry or major version.
_JETPACKS = {
    "4.6": "8.2",
    "5.0": "8.4",
    "5.1": "8.5",
    "6.0": "8.6",
    "6.1": "10.3",
    "6.2": "10.3",
    "7": "10.13",
    "7.2": "10.16",
    "7.2.2": "11.4",
}
# The chips whose DLA is supported from each release on, from "Working with DLA" in its manual.
_DLA_CHIPS = (
    ((0, 0), ("xavier",)),
    ((8, 4), ("orin", "xavier")),
    ((8, 6), ("orin",)),
    ((10, 8), ()),
    ((11, 4), ("orin",)),
    ((11, 5), ()),
)
# Wrong results that users have reported in a release's own kernels: NVIDIA/TensorRT issue 4820,
# ultralytics/ultralytics issue 22873, and NVIDIA/TensorRT-Edge-LLM issue 151.
_REPORTED_FAULTS = {
    "10.13": "on Thor, for YOLOv10 in FP16, for RT-DETR's boxes, and for MatMuls that share an "
    "input at batch 1",
}
_WITHOUT_DLA = ("nano", "orin-nano", "tx1", "tx2", "thor")
_VERSION = re.compile(r"\d{1,2}(\.\d{1,3}){0,3}")


@dataclass(frozen=True)
class Platform:
    """A board's TensorRT. `tensorrt` is a release such as "8.5", or "rtx".

    If it is None, the plan must work on all releases. `dla` is the chip whose DLA is targeted.
    """

    tensorrt: str | None = None
    jetpack: str | None = None
    dla: str | None = None

    @property
    def is_classic(self) -> bool:
        """Whether this is a specific release of TensorRT, and not TensorRT-RTX."""
        return self.tensorrt not in (None, RTX)

    @property
    def release(self) -> Release:
        """The release whose parser reads the model. TensorRT-RTX has the newest."""
        if not self.is_classic:
            return NEWEST
        major, minor = str(self.tensorrt).split(".")
        return int(major), int(minor)

    @property
    def typings(self) -> tuple[str, ...]:
        """The typing modes that the release supports, with the preferred one first."""
        if self.tensorrt and self.release >= (11, 0):
            return ("strong",)
        return ("strong", "weak") if self.release >= (10, 0) else ("weak",)

    @property
    def dla_chips(self) -> tuple[str, ...]:
        """The chips whose DLA it can build for, the usual one first."""
        if not self.is_classic:
            return "orin", "xavier"
        return next(chips for since, chips in reversed(_DLA_CHIPS) if since <= self.release)

    @property
    def reported_faults(self) -> str | None:
        """Where users have seen this release compute wrong results, whatever the model's ranges."""
        return _REPORTED_FAULTS.get(str(self.tensorrt))

    @property
    def forces_tf32(self) -> bool:
        """Whether FP32 Conv and GEMM layers use TF32 regardless of the builder's flags."""
        return self.tensorrt == RTX

    @property
    def builds_quickly(self) -> bool:
        """Whether builds are fast. Classic TensorRT times every kernel, which takes minutes."""
        return self.tensorrt == RTX

    def __str__(self) -> str:
        if not self.is_classic:
            return "TensorRT-RTX" if self.tensorrt else "any TensorRT"
        name = f"TensorRT {self.tensorrt}"
        return f"JetPack {self.jetpack} ({name})" if self.jetpack else name


def _tensorrt_of(version: str) -> str | None:
    def numbers(text: str) -> list[int]:
        return list(map(int, text.split(".")))

    given = numbers(version)
    earlier = [name for name in _JETPACKS if given[:1] <= numbers(name) <= given]
    return _JETPACKS[earlier[-1]] if earlier else None


def parse_jetpack(value: object) -> str:
    if _VERSION.fullmatch(text := str(value).strip()) and _tensorrt_of(text):
        return text
    raise ValueError(
        f"one of {', '.join(_JETPACKS)}, or a later one of the same major version. "
        "For any other, name its TensorRT with --tensorrt"
    )


def parse_tensorrt(value: object) -> str:
    """Parse a release.

    Only the first two numbers count. A float cannot tell 10.1 from 10.10, so it gets 10.1.
    """
    if (text := str(value).strip().lower()) == RTX:
        return text
    if _VERSION.fullmatch(text):
        major, minor = map(int, f"{text}.0".split(".")[:2])
        if (major, minor) >= OLDEST:
            return f"{major}.{minor}"
    raise ValueError(f"a release from 8.2 on, such as 8.6 or 10.3, or {RTX}")


def parse_dla(value: object) -> str:
    if (text := str(value).strip().lower()) in ("xavier", "orin"):
        return text
    lacking = re.sub(r"[ _]", "-", text).removeprefix("jetson-") in _WITHOUT_DLA
    why = ". That module has no DLA, so use its GPU, with --target fp16" if lacking else ""
    raise ValueError(f"xavier or orin{why}")


def named_platform(jetpack: str | None, tensorrt: str | None) -> Platform:
    """Make the platform that the options name.

    `tensorrt` overrides the JetPack's own release, for a board whose TensorRT was upgraded.
    """
    return Platform(tensorrt or (_tensorrt_of(jetpack) if jetpack else None), jetpack)


def show_release(release: Release) -> str:
    return "{}.{}".format(*release)
