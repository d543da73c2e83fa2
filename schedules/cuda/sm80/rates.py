"""What the estimates share, for one SM: an A100's data sheet, and L2 as fitted on an H100."""

from tuner.schedules.device import Device

CYCLES_PER_US = 1400
MEMORY_BYTES_PER_US = 1.8e6  # of the whole card
MMA_CYCLES = 2  # for 16 by 8 results, over 32 bytes of K
SHARED_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE = 128, 48
LOAD_CYCLES = 1700


def resident(threads: int, registers: int, shared_bytes: int, device: Device) -> int:
    """The blocks that an SM runs at once. The driver keeps 1 KB for each."""
    by_memory = (device.shared_bytes + 1024) // (shared_bytes + 1024)
    return max(min(by_memory, 65536 // (threads * min(registers, 255))), 1)
