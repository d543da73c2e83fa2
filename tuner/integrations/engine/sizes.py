"""The numbers of tokens at which our kernels are raced against the engine's."""

# A record serves from half its size to twice, and vLLM's graphs are dense up to 512 tokens.
RACED = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)
MOST_GRAPHED = 512  # tokens in vLLM's largest CUDA graph, by default
MOST_SEQUENCES = 1024  # in vLLM's batch on an H100, by default


def up_to(most: int) -> list[int]:
    """The raced sizes below `most`, and then that or the largest."""
    return [size for size in RACED if size < most] + [most] * (most <= RACED[-1])
