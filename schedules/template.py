"""What every template states about itself. Importing one loads neither torch nor TVM."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast, get_args

from tuner.ops import Operand, Workload, get_operator
from tuner.ops.core.operator import Tolerance
from tuner.ops.weights.packed import Derivation
from tuner.schedules.arch import arch_named
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config

if TYPE_CHECKING:
    from torch import Tensor
    from tvm.tirx import PrimFunc

GENERATED = "tvm"  # the backend of every kernel that we compile; all others are vendors'

C = TypeVar("C", bound=Config)

# Takes the operator's inputs, its outputs and, if the template asks for it, an int8 scratch tensor.
KernelFunction = Callable[..., object]
Features = Mapping[str, float]  # named inputs of the cost model


@dataclass(frozen=True)
class Counts:
    """An algorithm's analytical costs, which set it apart from others for the same operator."""

    traffic_bytes: int  # between the cores and the last cache
    synchronisations: int  # times that a tile of rows must gather a statistic before going on

    def features(self) -> dict[str, float]:
        return asdict(self)


class Template(ABC, Generic[C]):
    """One algorithm for an operator on one kind of hardware."""

    name: str  # stored in the database
    op: str
    backend: ClassVar[str]
    summary: str
    targets: ClassVar[tuple[str, ...]]
    config_type: type[C]  # a subclass that gives C its value need not repeat it here

    needs: ClassVar[tuple[str, ...]] = ()  # features of the device; see `Device.has`
    needs_alignment: ClassVar[bool] = True  # whether tensors must start on multiples of 16 bytes
    packages: ClassVar[tuple[str, ...]]  # another version of one of these makes its trials stale
    # For a plugin: modules whose code makes its trials stale when it changes, besides its own.
    sources: ClassVar[tuple[str, ...]] = ()
    # Raise this when kernels built earlier can no longer be called as the template now describes.
    convention: int = 1
    # What else shapes its kernels: the hash of a declaration, and the templates that it wraps.
    fingerprint: str = ""
    parts: tuple[Template[Any], ...] = ()
    last_resort: bool = False  # searched only where no other generated template applies
    yields_to: str | None = None  # a feature: on a device that has it, other templates come first

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        given = [kind for base in vars(cls).get("__orig_bases__", ()) for kind in get_args(base)]
        if given and is_dataclass(given[0]) and "config_type" not in vars(cls):
            cls.config_type = cast(type[C], given[0])

    def applies(self, workload: Workload, device: Device) -> bool:
        """Whether the algorithm can compute this workload here, whatever the config."""
        return device.target in self.targets and all(map(device.has, self.needs))

    def precedence(self, device: Device) -> int:
        """A search takes a generated template only if none with a lower number applies."""
        return 2 if self.last_resort else int(bool(self.yields_to and device.has(self.yields_to)))

    def flaw(self, config: C, workload: Workload, device: Device) -> str | None:
        """The validity rule: why this config cannot run, or None."""
        return None

    def waste(self, config: C, workload: Workload, device: Device) -> str | None:
        """The pruning rule: why this valid config is not worth a trial, or None."""
        return None

    def accepts(self, config: C, workload: Workload, device: Device) -> bool:
        return self.applies(workload, device) and self.flaw(config, workload, device) is None

    def shortlist(self, workload: Workload, device: Device) -> Sequence[C]:
        """The candidates that `configs` filters. A large space may drop those that fit no size."""
        return self.config_type.space()

    def configs(self, workload: Workload, device: Device) -> list[C]:
        """The space to search."""
        if not self.applies(workload, device):
            return []
        return [
            config
            for config in self.shortlist(workload, device)
            if not self.flaw(config, workload, device) and not self.waste(config, workload, device)
        ]

    def features(self, config: C, workload: Workload, device: Device) -> Features:
        """Hardware quantities for the cost model, beside the knobs.

        `estimate_us`, if given, is a rough analytical latency that the model learns to correct.
        """
        return {}

    def counts(self, config: C, workload: Workload, device: Device) -> Counts | None:
        """Analytical costs, for the cost model and listings. Read only stored device fields."""
        return None

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        """Whether kernels take a tensor in place, `misalignment` bytes past a multiple of 16.

        A fresh tensor, with `operand.strides()`, must be taken; dispatch copies one that is not.
        """
        return not (self.needs_alignment and misalignment) and is_as_made(operand, strides)

    def derivation(self, workload: Workload) -> Derivation | None:
        """The layout that kernels take a packed weight in, if it is not the saved form."""
        return None

    def plans_each_shape(self, workload: Workload, device: Device) -> bool:
        """Whether its library plans each new shape so slowly that it serves only tuned shapes."""
        return False

    def is_baseline(self, workload: Workload) -> bool:
        """Whether it is less accurate than the workload asks: timed as a peer, but never served."""
        return False

    def tolerance(self, workload: Workload) -> Tolerance:
        """The error that verification allows. Generated kernels all use the operator's own."""
        return get_operator(self.op).tolerance(workload)

    def scratch_bytes(self, config: C, workload: Workload, device: Device) -> int | None:
        """Working memory for one call, uninitialised; None if kernels have no such argument."""
        return None


class GeneratedTemplate(Template[C]):
    """A template that TVM compiles. Its kernel is in the module `kernel`, beside its own."""

    backend = GENERATED
    packages: ClassVar[tuple[str, ...]] = ("apache-tvm", "nvrtc")
    family: ClassVar[str]  # the first part of its name, where its class makes several templates
    kernel_function: ClassVar[str] = "trace"
    pipeline: ClassVar[str] = "s_tir"  # or "stack"; or "tirx", for a kernel that is no schedule
    pass_config: ClassVar[Mapping[str, object]] = {}  # for TVM's PassContext

    def variant(self, workload: Workload, device: Device) -> Mapping[str, Any]:
        """All that `trace` reads besides the config. Workloads that agree share one binary."""
        return {"dtype": workload.dtype, "sparsity": workload.sparsity, **workload.options}

    def cuda_arch(self, device: Device) -> str:
        """The target that the CUDA compiler is given."""
        return arch_named(device.arch).target

    @property
    def kernel_module(self) -> str | None:
        """It lies beside the space that the template comes from. A plugin may have none."""
        homes = (kind.__module__.rpartition(".") for kind in type(self).__mro__)
        return next((f"{folder}.kernel" for folder, _, name in homes if name == "space"), None)

    def trace(self, config: C, workload: Workload, device: Device) -> PrimFunc:
        """The kernel's TIR. This is where TVM is first imported."""
        function = getattr(import_module(str(self.kernel_module)), self.kernel_function)
        return function(config, workload, device, *self.trace_arguments(config, workload, device))

    def trace_arguments(self, config: C, workload: Workload, device: Device) -> tuple[object, ...]:
        """What the kernel's function takes after the config, the workload and the device."""
        return ()

    def adapted(self, kernel: KernelFunction, workload: Workload) -> KernelFunction:
        """A built kernel in the calling convention, if it takes more arguments than that has."""
        return kernel


class VendorTemplate(Template[C]):
    """A library's kernel, measured and dispatched like ours."""

    @abstractmethod
    def bind(self, config: C, workload: Workload, device: Device) -> KernelFunction:
        """The library call, in the calling convention of generated kernels."""


class TorchTemplate(VendorTemplate[Config]):
    """An operator in plain torch: the baseline, which also serves untuned calls and gradients."""

    backend = "torch"
    targets: ClassVar[tuple[str, ...]] = ("cuda", "cpu")
    packages: ClassVar[tuple[str, ...]] = ("torch",)

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        return True

    @abstractmethod
    def function(self, workload: Workload) -> Callable[..., Tensor | tuple[Tensor, ...]]:
        """A differentiable function of the public function's tensors, as the caller gave them."""

    def timed(self, workload: Workload) -> KernelFunction | None:
        """What to time in place of `bind`'s kernel, if that copies results which a call returns."""
        return None


def is_as_made(operand: Operand, strides: tuple[int, ...]) -> bool:
    """Whether these are the strides of a fresh tensor for the operand."""
    order = -1 if operand.column_major else 1
    return is_contiguous(operand.shape[::order], strides[::order])


def is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Follow torch's rule, under which a dimension of one may have any stride."""
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
