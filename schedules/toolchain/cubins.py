"""Read the device code that TVM 0.27 puts in a kernel file: a cubin, and how to launch its kernels.

It is a tree of modules. Counts and lengths take eight bytes, and each precedes what it measures.
"""

import struct
from collections.abc import Callable
from io import BytesIO
from typing import NamedTuple, TypeVar

from tuner.schedules.toolchain.errors import CompileError

T = TypeVar("T")

_SIZES = [f"{name}.{axis}" for name in ("blockIdx", "threadIdx", "clusterCtaIdx") for axis in "xyz"]
_LAUNCH = {name: str(at) for at, name in enumerate(_SIZES)} | {
    "tirx.use_dyn_shared_memory": "s",
    "tirx.use_programtic_dependent_launch": "p",
    "tirx.use_cooperative_launch": "c",
}
_FLOAT32 = bytes([2, 32, 1, 0])  # DLPack's code, bits and lanes


class DeviceKernel(NamedTuple):
    name: str
    arguments: str  # a letter each: `m` for a tensor map, `f` for an fp32, `w` for any other word
    launch: str  # a character of `_LAUNCH` for each setting; all but `p` and `c` take an argument


class _Reader(BytesIO):
    def number(self) -> int:
        return int(struct.unpack("<Q", self.read(8))[0])

    def block(self) -> bytes:
        return self.read(self.number())

    def text(self) -> str:
        return self.block().decode()

    def listed(self, item: Callable[[], T]) -> list[T]:
        return [item() for _ in range(self.number())]

    def kernel(self) -> DeviceKernel:
        _, name, types = self.text(), self.text(), self.listed(lambda: self.read(4))
        tags, are_maps = self.listed(self.text), self.listed(lambda: any(self.read(4)))
        for tag in {*tags} - _LAUNCH.keys():
            raise CompileError(f"{name} is launched with {tag}, which the launcher does not have")
        kinds = [
            "m" if at < len(are_maps) and are_maps[at] else "f" if own == _FLOAT32 else "w"
            for at, own in enumerate(types)
        ]
        return DeviceKernel(name, "".join(kinds), "".join(map(_LAUNCH.__getitem__, tags)))


def device_code(carried: bytes) -> tuple[bytes, list[DeviceKernel]]:
    """A CPU's kernel carries nothing."""
    if not carried:
        return b"", []
    tree = _Reader(carried)
    starts, _ = tree.listed(tree.number), tree.listed(tree.number)
    if (len(starts), tree.text(), tree.text()) != (3, "_lib", "cuda"):
        raise CompileError("a kernel file must carry one CUDA module, and no other")
    module = _Reader(tree.block())
    module.text()  # its format, which the driver tells by itself
    kernels = module.listed(module.kernel)
    return module.block(), kernels
