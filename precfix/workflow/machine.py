"""The machine that builds and runs engines, and the platform that the files are written for."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from precfix.backends.host import Host
from precfix.backends.probe import open_host, probe
from precfix.errors import BackendError, InputError
from precfix.options import Options
from precfix.progress import Progress
from precfix.storage.cache import Cache
from precfix.targets.environment import Environment
from precfix.targets.platforms import Platform, named_platform
from precfix.workflow.capacity import lack, mismatch


@dataclass
class Machine:
    """This machine, or the board that --host names. It is probed only when that is first needed.

    `made_for` is the platform of an existing plan. `cleanup` closes the host, and `warnings` is
    the command's list, to which the machine adds its own.
    """

    options: Options
    made_for: Platform | None
    scratch: Path
    cleanup: ExitStack
    progress: Progress
    warnings: list[str]

    @cached_property
    def cache(self) -> Cache:
        cache = Cache(self.options.cache)
        cache.trim()
        return cache

    @cached_property
    def host(self) -> Host:
        host = open_host(self.options, self.scratch, self.cache.engines, self.progress)
        self.cleanup.callback(host.close)
        return host

    @cached_property
    def environment(self) -> Environment:
        """The machine's GPU and TensorRT, as far as they can serve the target.

        For example, `builds` and `runs` are False for a DLA target if the machine has no DLA.
        """
        if self.options.no_engine and self.options.backend == "emulator":
            return Environment(obstacle="--no-engine was given")
        self.progress("Looking for TensorRT and a GPU")
        found = probe(self.host)
        other = mismatch(found, self._wanted(found))
        if other and self.options.host:
            raise InputError(
                f"With --host, {other}. Remove --jetpack and --tensorrt to use the board's release."
            )
        if lacking := other or lack(found, self.options.target):
            found = replace(found, builds=False, runs=False, obstacle=lacking)
        usable = found.builds if self.options.backend == "emulator" else found.runs
        if self.options.host and not usable:
            raise BackendError(
                f"{self.options.host} cannot be used: {found.obstacle}. Run `precfix doctor --host "
                f"{self.options.host}` for details, or remove --host to get a prediction from the "
                "CPU emulator."
            )
        return found

    def _wanted(self, found: Environment) -> Platform:
        """Return the platform that the flags name, or else that of the existing plan.

        The plan's platform is not used if this machine is a similar one that can build engines.
        """
        named = named_platform(self.options.jetpack, self.options.tensorrt)
        if named.tensorrt or not (planned := self.made_for) or not planned.is_classic:
            return named
        alike = found.platform.is_classic and not planned.jetpack
        return named if found.builds and (found.host or found.is_jetson or alike) else planned

    @cached_property
    def platform(self) -> Platform:
        """The platform that the files are written for.

        A TensorRT that can build engines but not run them says nothing about the user's board.
        """
        found = self.environment
        wanted = self._wanted(found)
        return found.platform if found.runs and not wanted.tensorrt else wanted

    @cached_property
    def runs_engines(self) -> bool:
        """Whether real engines, rather than the emulator, give the verdict."""
        found, wanted = self.environment, self.options.backend
        if wanted == "tensorrt" and not found.runs:
            raise BackendError(
                f"TensorRT cannot run engines: {found.obstacle}. "
                "Use --backend emulator for a prediction on the CPU."
            )
        if wanted == "auto" and found.gpu_present and not (found.runs or self.platform.tensorrt):
            self.warnings.append(f"The emulator was used: {found.obstacle}.")
        runs = found.runs and wanted != "emulator"
        if not runs and (faults := self.platform.reported_faults):
            self.warnings.append(
                f"Users have reported wrong results from TensorRT {self.platform.tensorrt} itself: "
                f"{faults}. The emulator cannot see such faults, so an emulated verdict does not "
                "cover them. Check the engine on the board, or with --host."
            )
        return runs
