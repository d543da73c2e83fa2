"""The classes of `cpu_platform`, which vLLM may import only once it has chosen that platform."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, PlatformEnum


class Platform(CpuPlatform):
    """As one from outside vLLM's tree, it takes the GPU's paths and none of the CPU build's."""

    _enum = PlatformEnum.OOT

    @classmethod
    def get_attn_backend_cls(cls, *given, **named):
        return "vllm.v1.attention.backends.flash_attn.FlashAttentionBackend"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        vllm_config.model_config.disable_cascade_attn = True
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.compilation_config.compile_sizes = []

    @classmethod
    def import_kernels(cls):
        pass


def kernels():
    from vllm.model_executor.kernels.linear import MPLinearKernel, scaled_mm

    from tests.engines.cpu_platform import slowly

    class Anywhere:
        is_supported = can_implement = classmethod(lambda cls, *given: (True, None))
        get_min_capability = classmethod(lambda cls: 0)

    class Fp8(Anywhere, scaled_mm.cutlass.CutlassFP8ScaledMMLinearKernel):
        pass

    class Int8(Anywhere, scaled_mm.cutlass.CutlassInt8ScaledMMLinearKernel):
        pass

    class Int4(Anywhere, MPLinearKernel):
        def process_weights_after_loading(self, layer):
            """Like Marlin, it leaves nothing of the checkpoint's layout."""
            words, scales = layer.weight_packed.data, layer.weight_scale.data
            codes = (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
            layer.expanded = codes * scales.repeat_interleave(self.config.group_size, 1)
            words.zero_()

        def apply_weights(self, layer, x, bias=None):
            return slowly(torch.nn.functional.linear)(x, layer.expanded, bias)

    return {"fp8": Fp8, "int8": Int8, "mp": Int4}
