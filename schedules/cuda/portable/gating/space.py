"""Gating on any GPU: a thread for each token."""

from tuner.ops import Workload
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.gating.config import GatingConfig
from tuner.schedules.device import Device


class PortableGating(PortableTemplate[GatingConfig]):
    name, op = "cuda.topk_gating", "topk_gating"
    summary = "a thread for each token"
    last_resort = True

    def applies(self, workload: Workload, device: Device) -> bool:
        return super().applies(workload, device) and workload.shape["tokens"] < 2**31


TEMPLATES = [PortableGating()]
