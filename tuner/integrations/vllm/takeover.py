"""From a loaded model to one that runs our kernels wherever they have won."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import vllm
from torch import nn
from vllm import envs
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.distributed import get_tp_group

import tuner
from tuner.integrations.engine.sites import Site
from tuner.integrations.engine.timing import Stopwatch
from tuner.integrations.engine.verdicts import Verdicts
from tuner.integrations.vllm import attention, experts
from tuner.integrations.vllm.copies import Copies
from tuner.integrations.vllm.linears import Linears
from tuner.integrations.vllm.log import log
from tuner.integrations.vllm.steps import Steps
from tuner.runtime.catalog import open_catalog
from tuner.runtime.dispatch import device_of
from tuner.runtime.misses import flush_misses, search_misses_command
from tuner.search_db import database_path


def refusal(config: Any, model_config: Any) -> str | None:
    """Why the whole model must stay vLLM's, or None."""
    offload = config.offload_config
    reasons = {
        "this is a draft model": model_config is not config.model_config,
        "LoRA is on": config.lora_config,
        "batch invariance is on": envs.VLLM_BATCH_INVARIANT,
        "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "sleep mode is on": model_config.enable_sleep_mode or model_config.enable_cumem_allocator,
        "weights may be replaced": config.weight_transfer_config,
        "this is no NVIDIA GPU": torch.version.hip or config.device_config.device_type == "xpu",
        "vLLM leaves compiling to torch": (
            config.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class Takeover:
    def __init__(self, config: Any) -> None:
        self._config, self._seconds = config, 0.0
        self._device = torch.empty(0, device=config.device_config.device).device
        versions = tuner.__version__, vllm.__version__, str(torch.__version__)
        self._verdicts = Verdicts(database_path(), (versions, device_of(self._device)))
        self._copies = Copies(config, self._device)
        self._sites: list[Site] = []

    def read(self, model: nn.Module) -> None:
        """Pack the weights that our kernels need in a form of their own."""
        with self._working():
            self._copies.read(model)

    def finish(self, model: nn.Module) -> None:
        config = self._config
        with self._working():
            linears = Linears(config, model, self._copies)
            others: list[Any] = [*attention.kinds(config, model), *experts.kinds(config, model)]
            sites = [*linears.sites, *(kind.site for kind in others)]
            for site in sites:
                site.survey()
            # Before any copy is dropped, so that all the misses are counted at once.
            steps = Steps.of(config, model, linears.products)
            if steps:
                steps.site.survey()
            self._decide(sites)
            linears.install(model)
            for kind in others:
                kind.install()
        if steps:
            steps.install(partial(self._decide_steps, steps.site))
        else:
            self._report()

    def _decide_steps(self, site: Site) -> None:
        """Whole steps are raced once vLLM has compiled the model."""
        with self._working():
            site.survey()
            self._decide([site])
        self._report()

    def _decide(self, sites: Sequence[Site]) -> None:
        stopwatch = cache(partial(Stopwatch, self._device))
        for site in sites:
            site.decide(self._verdicts, stopwatch)
        self._sites += sites
        if (ranks := get_tp_group()).world_size > 1:
            every: list[Any] = [None] * ranks.world_size
            own = {site.label: site.won for site in sites}
            torch.distributed.all_gather_object(every, own, ranks.cpu_group)
            for site in sites:
                site.won = set.intersection(*(rank.get(site.label, set()) for rank in every))

    @contextmanager
    def _working(self) -> Iterator[None]:
        """It leaves the random numbers and the free memory as it found them."""
        start, gpus = time.perf_counter(), [self._device] * (self._device.type == "cuda")
        with set_current_vllm_config(self._config), torch.no_grad(), torch.random.fork_rng(gpus):
            yield
        if gpus:
            torch.cuda.empty_cache()
        self._seconds += time.perf_counter() - start

    def _report(self) -> None:
        flush_misses()
        taken = [f"{site.label} at {site.summary()}" for site in self._sites if site.won]
        facts = [
            f"tir-tuner takes {'; '.join(taken)} tokens" if taken else "tir-tuner takes nothing"
        ]
        facts.append(f"That took {self._seconds:.1f} s, with {self._verdicts.raced} new races")
        facts += self._copies.notes()
        if missed := {workload for site in self._sites for workload in site.missed}:
            path, device = database_path(), device_of(self._device)
            facts.append(
                f"{len(missed)} workloads are not in {path};"
                f" `{search_misses_command(path)}` tunes them"
            )
            if not (taken or open_catalog(path).has_winners(device)):
                facts.append(f"That database has no winners for {device}, so check TUNER_DB")
        log.info("%s.", ". ".join(facts))
