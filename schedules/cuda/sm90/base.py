"""What every Hopper template states, and the rates that their estimates share."""

from typing import ClassVar

from tuner.ops import Workload
from tuner.schedules.arch import ARCHS
from tuner.schedules.cuda.portable.base import lacks_pdl
from tuner.schedules.device import Device
from tuner.schedules.template import C, GeneratedTemplate

SHARED_BYTES = ARCHS["sm_90"].shared_bytes
MAX_SIZE = 2**31 - 1024  # TMA coordinates are int32, and a cluster reaches up to 1024 past the edge

# For the estimates, as measured on an H100 SXM under load.
CYCLES_PER_US = 1600
MEMORY_BYTES_PER_US = 2.9e6
L2_BYTES_PER_CYCLE = 48  # into one SM
LOAD_CYCLES = 1650  # from issuing a load to its stage being free again


class HopperTemplate(GeneratedTemplate[C]):
    """A kernel that is written in TIRx. Its knob `early_start` launches it with PDL."""

    family, targets, pipeline = "hopper", ("cuda",), "tirx"
    needs: ClassVar[tuple[str, ...]] = ("mma",)

    def flaw(self, config: C, workload: Workload, device: Device) -> str | None:
        return lacks_pdl(config, device) or super().flaw(config, workload, device)


def usable_sms(sms: int, cluster: int) -> int:
    """Clusters do not cross GPCs, whose leftover SMs fit none of more than two blocks."""
    return sms if cluster <= 2 else max(int(sms * 0.92), 1)


def clusters(sms: int, cluster: int) -> int:
    """How many run at once, with a block on each SM."""
    return max(usable_sms(sms, cluster) // cluster, 1)


def launch_us(early_start: bool) -> float:
    return 2 if early_start else 3
