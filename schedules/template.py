"""What every template states about itself. Importing one loads neither torch nor TVM."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from tuner.ops import Operand, Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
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


@dataclass(frozen=True)
class Counts:
    """What an algorithm does by its own account, where that sets it apart from its rivals."""

    traffic_bytes: int  # between the cores and the last cache
    synchronisations: int  # times that a tile of rows must gather a statistic before going on

    def features(self) -> dict[str, float]:
        return asdict(self)


class Template(ABC, Generic[C]):
    """One algorithm for an operator on one kind of hardware."""

    name: str  # stored in the database
    op: str
    backend: ClassVar[str]
    summary: ClassVar[str]
    targets: ClassVar[tuple[str, ...]]
    config_type: type[C]

    needs: ClassVar[tuple[str, ...]] = ()  # features of the device; see `Device.has`
    packages: ClassVar[tuple[str, ...]]  # another version of one of these makes its trials stale
    # For a plugin: modules whose code makes its trials stale when it changes, besides its own.
    sources: ClassVar[tuple[str, ...]] = ()
    # Raise this when kernels built earlier can no longer be called as the template now describes.
    convention: ClassVar[int] = 1
    last_resort: ClassVar[bool] = False  # searched only where no other generated template applies

    def applies(self, workload: Workload, device: Device) -> bool:
        """Whether the algorithm can compute this workload here, whatever the config."""
        return device.target in self.targets and all(map(device.has, self.needs))

    def flaw(self, config: C, workload: Workload, device: Device) -> str | None:
        """The validity rule: why this config cannot run, or None."""
        return None

    def waste(self, config: C, workload: Workload, device: Device) -> str | None:
        """The pruning rule: why this valid config is not worth a trial, or None."""
        return None

    def accepts(self, config: C, workload: Workload, device: Device) -> bool:
        return self.applies(workload, device) and self.flaw(config, workload, device) is None

    def shortlist(self, workload: Workload, device: Device) -> Sequence[C]:
        """What `configs` sifts. A large space may leave out, once, what no sizes would let in."""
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

    def features(self, config: C, workload: Workload, device: Device) -> Mapping[str, float]:
        """Hardware quantities for the cost model, beside the knobs.

        `estimate_us`, if given, is a rough analytical latency that the model learns to correct.
        """
        return {}

    def counts(self, config: C, workload: Workload, device: Device) -> Counts | None:
        """For the cost model and for listings. It may read only the device's stored fields."""
        return None

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        """Whether kernels take a tensor as it lies, `misalignment` bytes past a multiple of 16.

        A fresh tensor, with `operand.strides()`, must be taken; dispatch copies one that is not.
        """
        return misalignment == 0 and is_contiguous(operand.shape, strides)

    def derivation(self, workload: Workload) -> Derivation | None:
        """The layout that kernels take a packed weight in, if it is not the saved form."""
        return None

    def plans_each_shape(self, workload: Workload, device: Device) -> bool:
        """Whether a new shape takes its library so long that it serves only the one it won at."""
        return False

    def is_baseline(self, workload: Workload) -> bool:
        """Whether it is less accurate than the workload asks: timed as a peer, but never served."""
        return False

    def tolerance(self, workload: Workload) -> Tolerance:
        """The operator's own, for every generated kernel."""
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
        return self.traced(config, workload, device)

    def traced(self, *arguments: object) -> PrimFunc:
        """Call the kernel's function, for a `trace` that gives it more arguments."""
        return getattr(import_module(str(self.kernel_module)), self.kernel_function)(*arguments)

    def adapted(self, kernel: KernelFunction, workload: Workload) -> KernelFunction:
        """A built kernel, given the bytes of those operands that it takes as bytes."""
        op = get_operator(self.op)
        types = [DTYPES[t.dtype] for t in (*op.inputs(workload), *op.outputs(workload))]
        places = [at for at, dtype in enumerate(types) if dtype.kernel_name != dtype.long_name]
        if not places:
            return kernel
        from torch import uint8

        def on_bytes(*tensors: Tensor) -> object:
            arguments = list(tensors)
            for at in places:
                arguments[at] = arguments[at].view(uint8)
            return kernel(*arguments)

        return on_bytes


class FamilyTemplate(GeneratedTemplate[C]):
    """A skeleton that several operators share. Each has an instance of its own."""

    def __init__(self, op: str) -> None:
        self.op, self.name = op, f"{self.family}.{op}"


class VendorTemplate(Template[C]):
    """A library's kernel, measured and dispatched like ours."""

    @abstractmethod
    def bind(self, config: C, workload: Workload, device: Device) -> KernelFunction:
        """The library call, in the calling convention of generated kernels."""


class TorchTemplate(VendorTemplate[Config]):
    """An operator's plain form: the baseline, and what serves misses and gradients."""

    backend = "torch"
    targets: ClassVar[tuple[str, ...]] = ("cuda", "cpu")
    config_type = Config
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
    """As torch has it: the stride of a dimension of one is arbitrary."""
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
