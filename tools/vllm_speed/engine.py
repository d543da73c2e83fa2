"""One engine in a process of its own, which times what it is asked to."""

import json
import os
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from tools.vllm_speed import weights

CONTEXT, STEPS, PROMPT = 928, 64, 2048
_WORDS = [*range(128)]
_FEW = 8  # steps of the shorter run, whose time is taken from the longer one's


class Engine:
    def __init__(
        self, fields: Mapping[str, Any], form: str, as_dense: bool, settings: Mapping[str, Any]
    ) -> None:
        """vLLM's own loader runs, but on tensors that are drawn on the device."""
        from vllm import LLM
        from vllm.model_executor.model_loader import DefaultModelLoader
        from vllm.platforms import current_platform

        def drawn(*unused: object) -> Iterator[tuple[str, torch.Tensor]]:
            return weights.tensors(fields, form, current_platform.device_type, as_dense)

        DefaultModelLoader._get_weights_iterator = drawn
        self._words = fields["vocab_size"]
        with TemporaryDirectory() as folder:
            stored = weights.quantization_config(form.partition("/")[0] if as_dense else form)
            config = {**fields, "quantization_config": stored}
            stated = {name: value for name, value in config.items() if value is not None}
            Path(folder, "config.json").write_text(json.dumps(stated))
            start = time.perf_counter()
            self._llm = LLM(
                folder, skip_tokenizer_init=True, dtype="bfloat16", max_model_len=4096,
                enable_prefix_caching=False, max_logprobs=len(_WORDS), **settings,
            )  # fmt: skip
            self.start_s = time.perf_counter() - start

    def started(self) -> float:
        return self.start_s

    def logprobs(self, batch: int, prompt: int) -> list[list[float]]:
        """Of 128 words, after each prompt and after each of three tokens that are forced on it."""
        results = self._generate(batch, prompt, 4, logprob_token_ids=_WORDS, allowed_token_ids=[5])
        steps = (step for result in results for step in result.outputs[0].logprobs)
        return [[step[word].logprob for word in _WORDS] for step in steps]

    def milliseconds(self, batch: int, on_gpu: bool) -> float:
        """Of a decoding step, or with no batch, of a prefill."""
        clock = self._busy_ms if on_gpu else self._wall_ms
        if not batch:
            return clock(1, PROMPT, 1)
        return (clock(batch, CONTEXT, _FEW + STEPS) - clock(batch, CONTEXT, _FEW)) / STEPS

    def _generate(self, batch: int, prompt: int, new: int, **sampling: Any) -> Any:
        from vllm import SamplingParams

        draw = random.Random(0).choices
        prompts = [{"prompt_token_ids": draw(range(self._words), k=prompt)} for _ in range(batch)]
        asked = SamplingParams(
            temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, **sampling
        )
        return self._llm.generate(prompts, asked, use_tqdm=False)

    def _wall_ms(self, *shape: int) -> float:
        start = time.perf_counter()
        self._generate(*shape)
        return (time.perf_counter() - start) * 1e3

    def _busy_ms(self, *shape: int) -> float:
        """The time in which a kernel or a copy ran."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._generate(*shape)
        results: Any = profile.profiler
        events = (e for e in results.kineto_results.events() if e.device_type().name == "CUDA")
        self.spans = sorted((e.start_ns(), e.end_ns(), e.name()) for e in events)
        busy, reached = Counter[str](), 0
        for start, end, name in self.spans:
            busy[name] += max(end, reached) - max(start, reached)
            reached = max(end, reached)
        return busy.total() / 1e6


def serve(pipe: Connection, variables: Mapping[str, str], *arguments: Any) -> None:
    """Answer each request, which is a method of `Engine` and its arguments."""
    os.environ.update(variables, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.dup2(2, 1)  # vLLM logs to its output
    engine = Engine(*arguments)
    for name, *given in iter(pipe.recv, None):
        pipe.send(getattr(engine, name)(*given))
