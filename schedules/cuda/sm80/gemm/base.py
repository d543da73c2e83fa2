"""The rules and the estimate of a block's main loop, for the GEMM and for experts."""

from tuner.schedules.common.tiling import slowest
from tuner.schedules.cuda.sm80 import rates
from tuner.schedules.cuda.sm80.gemm.config import MultistageConfig
from tuner.schedules.cuda.sm90.gemm.base import MainloopTraits
from tuner.schedules.device import Device

REACH = 1 << 35  # bytes between the rows of a tile, which a thread keeps as int32 counts of chunks
_MOST_REGISTERS = 264  # a little over the limit, since the estimate is high


def block_flaw(
    config: MultistageConfig, traits: MainloopTraits, device: Device, is_gated: bool
) -> str | None:
    if not (config.x_tiles and 0 < config.w_tiles <= 4):
        return "a warp has at least 8 rows of x, and from 16 to 64 of w"
    if config.threads not in (128, 256):
        return "a block has four or eight warps"
    if traits.ggml and config.warps_m > 1:
        return "each of ggml's panels is copied by the one warp that expands it"
    if is_gated and config.tile_n % 128:
        return "a tile needs a block of each of the two weights"
    if config.registers(traits) > _MOST_REGISTERS:
        return "the accumulators and the fragments do not fit in registers"
    if config.shared_bytes(traits) > device.shared_bytes:
        return "the stages do not fit in shared memory"
    return None


def block_waste(config: MultistageConfig, rows: float) -> str | None:
    """`rows` is how many of x share a w."""
    if config.tile_m < min(rows, 64):
        return "each row of tiles reads all of w again"
    if config.warps_m > 1 and config.x_tiles < 4:
        return "several warps would read w for a few rows each"
    return None


def resident(config: MultistageConfig, traits: MainloopTraits, device: Device) -> int:
    registers, shared_bytes = config.registers(traits), config.shared_bytes(traits)
    return rates.resident(config.threads, registers, shared_bytes, device)


def cycles(
    config: MultistageConfig, traits: MainloopTraits, device: Device, per_sm: int, steps: int
) -> float:
    """For an SM to run so many blocks, of so many k-tiles each."""
    products = config.tile_m * config.tile_n / 128 * traits.loaded_bytes / 32
    read = traits.stage_bytes(config.tile_m * config.warps_n, config.tile_n * config.warps_m)
    sharing = min(resident(config, traits, device), per_sm)
    step = slowest(
        products * rates.MMA_CYCLES / (1 + traits.sparse)
        + traits.expands * (1 + traits.ggml) * config.tile_n * config.warps_m * 2.5,
        read / rates.SHARED_BYTES_PER_CYCLE,
        traits.stage_bytes(config.tile_m, config.tile_n) / rates.L2_BYTES_PER_CYCLE,
        rates.LOAD_CYCLES / ((config.stages - 1) * sharing),
    )
    step *= 1 + 12 / (config.threads * sharing)  # few warps hide less of each other's waits
    epilogue = config.tile_m * config.tile_n / 2.5 / sharing
    return per_sm * (steps * step + epilogue) + rates.LOAD_CYCLES
