"""Read the model, power mode and clocks of a Jetson or of a discrete GPU."""

import glob
import os
import re
import subprocess
from typing import Any, Dict, Optional

_CHIPS = {
    "tegra210": "nano",
    "tegra186": "tx2",
    "tegra194": "xavier",
    "tegra234": "orin",
    "tegra264": "thor",
}
_JETPACKS = {"32": "4", "34": "5", "35": "5", "36": "6", "38": "7", "39": "7"}
_GPU_NODE = re.compile(r"\.(gpu|gm20b|gp10b|gv11b|ga10b)$|^gpu-gpc")
_COMMAND_SECONDS = 20


def describe_board(root: str = "/") -> Dict[str, Any]:
    """Describe the board, its power mode and its clocks.

    The clocks are the configured limits, because the current frequencies change all the time.
    """
    compatible = _read(root, "proc/device-tree/compatible")
    board = next((name for chip, name in _CHIPS.items() if chip in compatible), None)
    release = re.search(r"R(\d+).*?REVISION: ([\d.]+)", _read(root, "etc/nv_tegra_release"))
    if not board and not release:
        return _describe_card()
    mode = re.search(r"NV Power Mode: *(.+)", _output_of("nvpmodel", "-q"))
    jetpack = _output_of("dpkg-query", "--show", "--showformat=${Version}", "nvidia-jetpack")
    clocks = {"cpu": _limits(root, "sys/devices/system/cpu/cpu0/cpufreq/scaling_{}_freq", 1000)}
    for path in sorted(glob.glob(os.path.join(root, "sys/class/devfreq/*"))):
        if _GPU_NODE.search(os.path.basename(path)):
            clocks["gpu"] = _limits(path, "{}_freq", 1000000)
    return {
        "board": board,
        "board_model": _read(root, "proc/device-tree/model") or None,
        "jetpack": re.split(r"[-+]", jetpack)[0] or (release and _JETPACKS.get(release.group(1))),
        "l4t": release and ".".join(release.groups()),
        "power_mode": mode and mode.group(1).strip(),
        "clocks": ", ".join(f"{part} {span}" for part, span in clocks.items() if span) or None,
    }


def _describe_card() -> Dict[str, Any]:
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"
    query = "--query-gpu=power.limit,clocks.max.sm,clocks.max.memory"
    answer = _output_of("nvidia-smi", f"--id={first}", query, "--format=csv,noheader")
    parts = [part.strip() if re.match(r"\s*\d", part) else "" for part in answer.split(",")]
    if len(parts) != 3:
        return {}
    clocks = [f"{name} up to {limit}" for name, limit in zip(("gpu", "memory"), parts[1:]) if limit]
    return {"power_mode": parts[0] or None, "clocks": ", ".join(clocks) or None}


def _limits(folder: str, pattern: str, per_megahertz: int) -> Optional[str]:
    texts = [_read(folder, pattern.format(end)) for end in ("min", "max")]
    if not all(text.isdigit() for text in texts):
        return None
    low, high = (int(text) // per_megahertz for text in texts)
    return f"fixed at {high} MHz" if low == high else f"{low} to {high} MHz"


def _read(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), "rb") as stream:
            return stream.read().decode(errors="replace").strip("\0\n ")
    except OSError:
        return ""


def _output_of(*command: str) -> str:
    """Return a command's output, or an empty string if the command is missing or fails."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
    try:
        output = subprocess.check_output(
            command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_COMMAND_SECONDS,
            env=dict(os.environ, PATH=path),
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return output.decode(errors="replace").strip()
