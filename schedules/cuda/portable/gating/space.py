"""Gating on any GPU: a thread for each token."""

from __future__ import annotations

from tuner.ops import Workload
from tuner.schedules.common.gating import GatingTemplate
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.gating.config import PortableGatingConfig
from tuner.schedules.device import Device


class PortableGating(PortableTemplate[PortableGatingConfig], GatingTemplate[PortableGatingConfig]):
    name = "cuda.topk_gating"
    summary = "a thread for each token"
    last_resort = True
    config_type = PortableGatingConfig

    def applies(self, workload: Workload, device: Device) -> bool:
        return super().applies(workload, device) and workload.shape["tokens"] < 2**31


TEMPLATES = [PortableGating()]
