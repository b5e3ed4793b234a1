"""Open the host that builds engines, and find out which GPU and TensorRT it has."""

import os
from dataclasses import fields
from pathlib import Path

from precfix.backends.host import Host, LocalHost
from precfix.backends.ssh import SshHost
from precfix.errors import CandidateError, InputError
from precfix.options import Options
from precfix.progress import Progress, silent
from precfix.targets.environment import Environment

_PROBE_SECONDS = 300
_CHOICES = {
    "module": ("PRECFIX_TENSORRT", ("tensorrt", "tensorrt_rtx")),
    "cuda": ("PRECFIX_CUDA", ("pycuda", "cuda-bindings")),
}


def open_host(
    options: Options, scratch: Path, artifacts: Path, progress: Progress = silent
) -> Host:
    """Return the board that --host names, or else this machine."""
    if options.host:
        return SshHost(options.host, options.host_python, options.host_cache, scratch, progress)
    return LocalHost(scratch, artifacts)


def probe(host: Host) -> Environment:
    """Describe the host's GPU and TensorRT.

    A missing TensorRT or GPU is not an error. The result's `obstacle` then says what is missing.
    """
    job = {"kind": "probe"}
    for key, (variable, allowed) in _CHOICES.items():
        if (value := os.environ.get(variable, "")) and value not in allowed:
            raise InputError(f"{variable} is '{value}'. Set it to {' or '.join(allowed)}.")
        job[key] = value
    try:
        with host.run(job, _PROBE_SECONDS) as done:
            known = {field.name for field in fields(Environment)}
            return Environment(
                host=host.name, **{k: v for k, v in done.result.items() if k in known}
            )
    except CandidateError as error:
        return Environment(host=host.name, obstacle=f"TensorRT fails to start: {error}")
