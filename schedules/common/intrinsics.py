"""Tensor intrinsics for `Schedule.tensorize`, on square tiles."""

from collections.abc import Callable

from tvm import s_tir, tirx
from tvm.script import tirx as T

Body = Callable[..., None]
Tile = Callable[[bool], tirx.Buffer]  # declares a parameter; it is told whether that is for `code`


def register_intrinsic(name: str, tiles: list[Tile], axes: str, meaning: Body, code: Body) -> str:
    """Register `code(*tiles)` as the form of a loop nest around `meaning(*tiles, *indices)`.

    The last tile is the result. `axes` is as in `axis.remap`.
    """

    def body(is_code: bool) -> None:
        given = [tile(is_code) for tile in tiles]
        side = given[0].shape[0]
        *sources, result = (tile[0:side, 0:side] for tile in given)
        with T.sblock("root"):
            T.reads(*[result] * ("R" in axes), *sources)
            T.writes(result)
            if is_code:
                code(*given)
            else:
                with T.grid(*[side] * len(axes)) as loops, T.sblock("element"):
                    meaning(*given, *T.axis.remap(axes, loops))

    def traced(is_code: bool) -> tirx.PrimFunc:
        @T.prim_func(s_tir=True)
        def main() -> None:
            body(is_code)

        return main

    s_tir.TensorIntrin.register(name, traced(False), traced(True))
    return name
