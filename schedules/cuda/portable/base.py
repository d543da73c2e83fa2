"""What every portable CUDA template states."""

from typing import ClassVar

from tuner.schedules.device import Device
from tuner.schedules.knobs import Config
from tuner.schedules.template import C, GeneratedTemplate


class PortableTemplate(GeneratedTemplate[C]):
    family, targets = "cuda", ("cuda",)
    needs: ClassVar[tuple[str, ...]] = ("mma",)
    needs_alignment = False


def lacks_pdl(config: Config, device: Device) -> str | None:
    """The flaw of a config that starts early, on a card that cannot."""
    if getattr(config, "early_start", False) and not device.has("pdl"):
        return "the device has no programmatic dependent launch"
    return None
