"""NVIDIA's architectures and cards. Templates ask for features, and only this table names them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple


class PeakRates(NamedTuple):
    """A card's peak rates for dense operands, from its data sheet."""

    terabytes: float  # of memory traffic in a second
    tensor_teraflops: float  # in 16 bits; 8-bit types run at twice this, and TF32 at half
    fp32_teraflops: float


@dataclass(frozen=True)
class Arch:
    target: str  # as the compiler is given it
    shared_bytes: int  # the most shared memory that one block may take
    features: frozenset[str]
    cards: Mapping[str, PeakRates] = field(default_factory=dict)


_AMPERE = frozenset({"mma"})  # tensor cores for bf16, fp16 and int8, through mma.sync
_ADA = _AMPERE | {"fp8"}
# The tensor memory accelerator, thread block clusters, programmatic dependent launch, and
# products and differences of pairs of bf16.
_HOPPER = _ADA | {"tma", "cluster", "pdl", "bf16x2"}

ARCHS = {
    "sm_80": Arch("sm_80", 163 << 10, _AMPERE, {
        "NVIDIA A100-SXM4-80GB": PeakRates(2.039, 312, 19.5),
        "NVIDIA A100-SXM4-40GB": PeakRates(1.555, 312, 19.5),
    }),
    "sm_86": Arch("sm_86", 99 << 10, _AMPERE),
    "sm_89": Arch("sm_89", 99 << 10, _ADA),
    "sm_90": Arch("sm_90a", 227 << 10, _HOPPER | {"wgmma"}, {  # no later one has wgmma
        "NVIDIA H100 80GB HBM3": PeakRates(3.35, 989, 67),
        "NVIDIA H100 PCIe": PeakRates(2.0, 756, 51),
        "NVIDIA H200": PeakRates(4.8, 989, 67),
    }),
    "sm_100": Arch("sm_100", 227 << 10, _HOPPER),
    "sm_120": Arch("sm_120", 99 << 10, _HOPPER),
}  # fmt: skip


def capability(name: str) -> int:
    """The compute capability as one number: 90 for sm_90."""
    return int(name.removeprefix("sm_"))


@cache
def arch_named(name: str) -> Arch:
    """An architecture that is not listed is taken to be like the last one before it."""
    earlier = [arch for known, arch in ARCHS.items() if capability(known) <= capability(name)]
    like = earlier[-1] if earlier else Arch(name, 48 << 10, frozenset())
    return ARCHS.get(name) or replace(like, target=name, cards={})
