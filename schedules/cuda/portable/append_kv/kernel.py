"""Writing to a paged cache on any GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload, get_operator
from tuner.ops.append_kv.declaration import Loops, Move, declare
from tuner.schedules.cuda.portable.append_kv.config import AppendConfig
from tuner.schedules.cuda.portable.append_kv.vectors import Vectors
from tuner.schedules.cuda.ptx import memory
from tuner.schedules.cuda.signature import launched
from tuner.schedules.device import Device


class _Threads(Loops):
    def __init__(self, config: AppendConfig, dtype: str) -> None:
        self._has_vectors, self._dtype = config.vectors, dtype
        self._threads, self._rows = config.row_threads, config.block_rows
        self._early_start = config.early_start

    @contextmanager
    def rows(self, count: Any, tensors: Sequence[Buffer]) -> Iterator[Any]:
        with (
            T.thread_binding(T.ceildiv(count, self._rows), thread="blockIdx.x") as block,
            T.thread_binding(T.int64(self._rows * self._threads), thread="threadIdx.x") as thread,
        ):
            row, self._lane = block * self._rows + thread // self._threads, thread % self._threads
            if self._early_start:
                # Otherwise the compiler takes the inputs as constant, and may load before the wait.
                with T.If(row == 0), T.Then():
                    for tensor in tensors:
                        memory.prefetch(tensor.data)
                T.evaluate(T.ptx.griddepcontrol.wait())
                T.evaluate(T.ptx.griddepcontrol.launch_dependents())
            with T.If(row < count), T.Then():
                yield row

    @contextmanager
    def columns(self, count: int) -> Iterator[Any]:
        with T.unroll(T.int64(-(-count // self._threads))) as step:
            column = step * self._threads + self._lane
            with T.If(column < count), T.Then():
                yield column

    def store(self, moves: Sequence[Move]) -> None:
        """Only a call can tell whether its strides keep a row aligned."""
        own = Vectors(self._dtype, self._lane, self._threads)
        whole = [move for move in moves if self._has_vectors and own.takes(move)]
        if whole:
            with T.If(own.are_aligned(whole)):
                with T.Then():
                    own.store(whole)
                with T.Else():
                    super().store(whole)
        super().store([move for move in moves if not (whole and own.takes(move))])

    def require(self, condition: Any) -> None:
        T.evaluate(T.cuda.trap_when_assert_failed(condition))


def trace(config: AppendConfig, workload: Workload, device: Device) -> PrimFunc:
    main = declare(get_operator(workload.op), workload, _Threads(config, workload.dtype))
    return launched(main, config.early_start)
