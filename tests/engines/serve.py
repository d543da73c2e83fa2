"""A process that starts vLLM's engine once for each line of its input, in a fork of itself.

Importing vLLM takes most of a start. A line has the model, settings, variables and an output file.
"""

import json
import os
import sys
import traceback
from collections import Counter
from importlib import import_module
from pathlib import Path

from tools.vllm_speed.network import only_loopback

# Long enough to be cut into several steps, some of which mix prompts and decoding.
PROMPTS = [[(7 * at + seed) % 250 for at in range(size)] for seed, size in enumerate((4, 21, 9))]
SETTINGS = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16}
SETTINGS |= {"kv_cache_memory_bytes": 1 << 22, "max_logprobs": -1, "skip_tokenizer_init": True}


def serve(model, settings):
    """The log-probabilities of three steps for each prompt, and the operators that were called."""
    import torch
    from vllm import LLM, SamplingParams

    torch._dynamo.config.disable = settings.get("enforce_eager", False)  # or the sampler compiles
    llm, calls = LLM(model, **SETTINGS | settings), Counter()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == "Dispatcher.call":
            calls[frame.f_locals["op"].name] += 1

    forced = SamplingParams(max_tokens=3, logprobs=-1, allowed_token_ids=[5], detokenize=False)
    sys.setprofile(note)
    results = llm.generate([{"prompt_token_ids": own} for own in PROMPTS], forced, use_tqdm=False)
    sys.setprofile(None)
    steps = [step for result in results for step in result.outputs[0].logprobs]
    logprobs = [[step[token].logprob for token in sorted(step)] for step in steps]
    ours = [name for name in sys.modules if name.startswith("tuner.integrations.vllm.")]
    llm.llm_engine.engine_core.shutdown()
    return {"logprobs": logprobs, "calls": calls, "modules": ours}


def main():
    only_loopback()
    sys.modules.update(tvm=None, xgboost=None)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for name in ("entrypoints.llm", "v1.worker.cpu_worker", "model_executor.models.qwen3_moe"):
        import_module(f"vllm.{name}")
    for line in sys.stdin:
        model, settings, variables, output = json.loads(line)
        if (child := os.fork()) == 0:
            log = os.open(f"{output}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(log, 1), os.dup2(log, 2)
            os.environ.update(variables)
            try:
                Path(output).write_text(json.dumps(serve(model, settings)))
            except BaseException:
                traceback.print_exc()
            sys.stdout.flush()
            os._exit(0)
        os.waitpid(child, 0)
        print(output, file=answers, flush=True)


if __name__ == "__main__":
    main()
