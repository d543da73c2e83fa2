"""The hardware that a trial is measured on and a winner is served on."""

import ctypes
import platform
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from tuner.schedules.arch import arch_named, capability

TARGETS = ("cuda", "cpu")
_TARGET_ALIASES = {"gpu": "cuda", "llvm": "cpu"}

# Part of a CPU's identity in the database, so fixed: a longer list would orphan stored winners.
_CPU_FEATURES = (
    "sse4_2", "avx", "avx2", "fma", "f16c", "avx_vnni", "avx512f", "avx512bw", "avx512vl",
    "avx512_vnni", "avx512_bf16", "avx512_fp16", "amx_bf16", "amx_int8",
    "asimd", "asimddp", "asimdhp", "i8mm", "bf16", "sve", "sve2",
)  # fmt: skip
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # on x86-64


@dataclass(frozen=True)
class Device:
    """A kind of GPU or CPU. Two devices with the same first four fields share their winners."""

    target: str  # "cuda" or "cpu"
    name: str
    arch: str  # "sm_90", or the machine and its vector features: "x86_64+avx+avx2"
    units: int  # SMs or threads
    shared_bytes: int = field(default=0, compare=False)  # the most that one block may take
    cache_bytes: int = field(default=32 << 20, compare=False)  # what timing rotates weights past
    refused: tuple[str, ...] = field(default=(), compare=False)  # features that it may not use

    @property
    def capability(self) -> int:
        """A GPU's compute capability, which libraries state their support by; 0 for a CPU."""
        return capability(self.arch) if self.target == "cuda" else 0

    def has(self, feature: str) -> bool:
        """A GPU's features are those of `arch.ARCHS`, and a CPU's are spelt as in /proc/cpuinfo."""
        own = arch_named(self.arch).features if self.target == "cuda" else self.arch.split("+")
        return feature in own and feature not in self.refused

    def to_json(self) -> dict[str, Any]:
        """Return the fields that identify the device in the database."""
        return {"target": self.target, "name": self.name, "arch": self.arch, "units": self.units}

    def __str__(self) -> str:
        if self.target == "cuda":
            return self.name
        return f"{self.name} ({self.units} thread{'s' * (self.units != 1)})"


def parse_target(text: str) -> str:
    """`cuda` or `cpu`, from any accepted spelling."""
    target = text.strip().lower()
    target = _TARGET_ALIASES.get(target, target)
    if target not in TARGETS:
        raise ValueError(f"unknown target {text!r}; use cuda or cpu")
    return target


def find_device(target: str | None = None) -> Device:
    """This machine's device for a target; without one, its GPU if it has one."""
    import torch

    if target is None:
        target = "cuda" if torch.cuda.is_available() else "cpu"
    if parse_target(target) == "cpu":
        return cpu_device(torch.get_num_threads())
    if problem := missing_gpu():
        raise ValueError(f"cannot use target cuda: {problem}, or pass --target cpu")
    return cuda_device(torch.cuda.current_device())


def missing_gpu() -> str | None:
    """Why torch sees no NVIDIA GPU, with the fix; None if it sees one."""
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA; install a CUDA build of torch"
    if not torch.cuda.is_available():
        return "no NVIDIA GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return None


@cache
def cuda_device(index: int) -> Device:
    import torch

    gpu: Any = torch.cuda.get_device_properties(index)
    arch, sms = f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count
    return Device("cuda", gpu.name, arch, sms, gpu.shared_memory_per_block_optin, gpu.L2_cache_size)


@cache
def cpu_device(threads: int) -> Device:
    facts: dict[str, str] = {}
    with Path("/proc/cpuinfo").open() as lines:
        for line in iter(lambda: lines.readline().strip(), ""):  # the first processor only
            key, _, value = line.partition(":")
            facts[key.strip().lower()] = " ".join(value.split())
    flags = (facts.get("flags") or facts.get("features", "")).split()
    name = facts.get("model name") or f"{platform.machine()} {facts.get('cpu part', 'CPU')}"
    arch = "+".join([platform.machine(), *(f for f in _CPU_FEATURES if f in flags)])
    amx = tuple(flag for flag in flags if flag.startswith("amx_"))
    return Device(
        "cpu", name, arch, threads, refused=amx if amx and not request_tile_state() else ()
    )


@cache
def request_tile_state() -> bool:
    """Ask Linux to let this process use AMX's registers. Without that, using one kills it."""
    numbers = _ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, numbers)) == 0)


def vector_lanes(device: Device) -> int:
    """fp32 values in a vector register."""
    return 16 if device.has("avx512f") else 8 if device.has("avx") else 4


def has_vnni(device: Device) -> bool:
    """Whether the CPU has VNNI at the full width of its vectors."""
    return device.has("avx512_vnni" if device.has("avx512f") else "avx_vnni")


def vector_registers(device: Device) -> int:
    return 16 if device.has("x86_64") and not device.has("avx512f") else 32
