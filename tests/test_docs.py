"""Each page opens with an example, the examples run as they stand, and links lead somewhere."""

import inspect
import re
import shlex
import shutil
import string
import sys
from importlib import import_module
from pathlib import Path

import gguf
import numpy
import pytest
import torch
import transformers

import tuner
from tests.checkpoints.models import SCHEMES, parts, small_model, write
from tests.ggml import kind, write_gguf
from tests.helpers import A100, H100, ROOT, execute, stored_trials
from tests.patching.test_transformers import build
from tests.schedules.kernel import Kernel
from tests.schedules.test_cubins import compile_for
from tests.schedules.test_kernels import check
from tuner.candidates import Candidate
from tuner.frontend.registry import unregister
from tuner.ops import get_operator
from tuner.schedules import TEMPLATES
from tuner.schedules.device import find_device
from tuner.search.session import start_workers
from tuner.search_db import KernelStore
from tuner.workers.compiler import CompilePool

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_ID, SMALL_HUB_ID = "Qwen/Qwen2.5-0.5B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
SWIGLU = get_operator("swiglu")


def blocks(language, pages=PAGES):
    fence = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [text for page in pages for text in fence.findall(page.read_text())]


def module_name(code):
    """A block that starts with `# NAME.py` is a file, which the reader is told to save."""
    named = re.match(r"# (\w+)\.py\n", code)
    return named and named[1]


def for_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def commands():
    lines = (line for text in blocks("sh") for line in text.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tuner ")]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The files that examples name, in the current folder. A tiny model stands for the hub's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = build("qwen2")
    model.save_pretrained(HUB_ID)
    model.save_pretrained(SMALL_HUB_ID)
    vocabulary = {letter: at for at, letter in enumerate(f"Ġ{string.printable[:94]}")}
    transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(SMALL_HUB_ID)
    write(Path(f"{HUB_ID}-AWQ"), small_model(), SCHEMES["awq"], parts("awq"))
    model.config.save_pretrained("path/to")
    Path("shapes.csv").write_text(blocks("csv")[0])
    shapes = {"blk.0.attn_q.weight": (8, 256), "blk.0.ffn_up_exps.weight": (4, 8, 64)}
    packed = {
        name: (gguf.quantize(numpy.ones(shape, numpy.float32), kind("q8_0")), "q8_0")
        for name, shape in shapes.items()
    }
    write_gguf("model.gguf", packed)


@pytest.fixture(scope="module")
def saved_modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    for code in filter(module_name, blocks("python")):
        (folder / f"{module_name(code)}.py").write_text(code)
    return folder


@pytest.fixture
def plugins(saved_modules, monkeypatch):
    """The pages' modules can be imported, and what they register is forgotten afterwards."""
    monkeypatch.syspath_prepend(saved_modules)
    built_in = set(TEMPLATES)
    yield
    for name in ("softsign_gate", "unit_rows", "pair_sums"):
        unregister(name)
    for name in TEMPLATES.keys() - built_in:
        del TEMPLATES[name]
    for path in saved_modules.glob("*.py"):
        sys.modules.pop(path.stem, None)


@for_pages(PAGES)
def test_a_page_opens_with_an_example(page):
    opening = re.match(r"# .*\n\n((?:(?!#|```|\|).*\n)*)```(python|sh)\n", page.read_text())
    assert opening and opening[1].count("\n") <= 8


@pytest.mark.slow
def test_every_command_runs(run, tuned_cpu, files, plugins, monkeypatch):
    """A search is only listed."""
    monkeypatch.delenv("TUNER_BACKENDS")
    monkeypatch.delenv("TUNER_TABLES")
    for module in ("tma_swiglu", "my_ops"):
        import_module(module)
    execute(tuned_cpu, "UPDATE standings SET latency_us = latency_us * 1000")
    shutil.copy(tuned_cpu, "yesterday.db")
    Path("build").mkdir(exist_ok=True)
    Path("build/tables.json").write_text('[{"op": "add", "shape": {"n": 64}}]')
    assert len(commands()) > 30
    for words in commands():
        status = 2 if words[0] == "profile" else 0  # the workload is not tuned
        printed = run(*words, *["--dry-run"] * (words[0] == "search"), status=status)
        assert "--help" not in printed.err


def shrunk(code):
    """On the CPU, with small sizes, one trial, and a backend of torch.compile that is quick."""
    code = re.sub(r"\b(1024|4096|8192|100_000)\b", "256", code)
    code = code.replace('"cuda" if', '"cpu" if')
    code = code.replace('forward, backend="tuner"', 'forward, backend="eager"')
    code = code.replace('"max_new_tokens": 64', '"max_new_tokens": 2')
    code = re.sub(r"trials=\d+", "trials=1", code)
    return code.replace("fullgraph=True", "fullgraph=True, backend='aot_eager'")


@for_pages([page for page in PAGES if blocks("python", [page])])
@pytest.mark.slow
def test_a_pages_python_runs_in_order(page, files, plugins, monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    names = {}
    for code in blocks("python", [page]):
        if module_name(code):
            import_module(module_name(code))
        else:
            # TVMScript reads a function's source, so the block needs a file.
            (path := Path(f"block{len(names)}.py").resolve()).write_text(shrunk(code))
            exec(compile(shrunk(code), str(path), "exec"), names)
            assert "y" not in names or names["y"].isfinite().all()


def shown_signatures():
    text = "\n".join(page.read_text() for page in PAGES)
    return re.findall(r"^```text\ntuner\.(\w+)(\([^`]*\))\n```", text, re.MULTILINE)


@pytest.mark.parametrize(("name", "parameters"), shown_signatures(), ids=lambda text: text[:16])
def test_a_signature_is_the_real_one(name, parameters):
    real = inspect.signature(getattr(tuner, name)).parameters.values()
    plain = inspect.Signature([each.replace(annotation=each.empty) for each in real])
    assert inspect.signature(eval(f"lambda {parameters[1:-1]}: None".replace("\n", ""))) == plain


def test_the_template_of_ones_own_is_searched_and_served(run, db, plugins, monkeypatch):
    monkeypatch.setattr("tuner.search.session.start_workers", start_workers)  # with the new path
    monkeypatch.setenv("TUNER_PLUGINS", "no_such_module")
    assert "'no_such_module', which does not import" in run("ops", status=2).err
    monkeypatch.setenv("TUNER_PLUGINS", "my_templates")
    monkeypatch.setitem(TEMPLATES, "cpu.add", TEMPLATES["cuda.add"])
    run("search", "--target", "cpu", "-op", "add", "--shape", 100000, "--trials", 2, "--jobs", 1)
    trials = stored_trials(db, get_operator("add").workload((100000,), "fp32"))
    assert ("mine.add", "ok") in [(trial.template, trial.status) for trial in trials]
    monkeypatch.setenv("TUNER_BACKENDS", "tvm")
    kernel, (x, y) = tuner.load("add", (99999,), "fp32", device="cpu"), torch.randn(2, 99999)
    assert kernel.template == "mine.add" and torch.equal(kernel(x, y), x + y)

    mine = import_module("my_templates").ChunkedAdd
    with pytest.raises(TypeError, match="must be an instance"):
        tuner.register_template(mine)
    monkeypatch.setattr(mine, "name", "cpu.gemm")
    with pytest.raises(ValueError, match="is taken by CpuGemm"):
        tuner.register_template(mine())


HOPPER_SAMPLES = [("bf16", (8, 4, True)), ("fp16", (16, 4, False)), ("fp32", (16, 2, True))]


def hopper_candidate(knobs):
    module = import_module("tma_swiglu")
    return Candidate(TEMPLATES["mine.tma_swiglu"], module.TmaSwigluConfig(*knobs))


@pytest.mark.parametrize(("dtype", "knobs"), HOPPER_SAMPLES)
def test_the_hopper_kernel_compiles(dtype, knobs, plugins):
    candidate, workload = hopper_candidate(knobs), SWIGLU.workload((37, 520), dtype)
    assert candidate.accepts(workload, H100) and not candidate.accepts(workload, A100)
    assert not candidate.accepts(SWIGLU.workload((37, 523), dtype), H100)
    assert compile_for(candidate, workload, H100).spilled_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "knobs"), HOPPER_SAMPLES)
def test_the_hopper_kernel_matches_the_reference(dtype, knobs, plugins, db):
    """The larger shapes take each block around its stages several times."""
    candidate, device = hopper_candidate(knobs), find_device("cuda")
    shapes = [(1, 8), (37, 520), (3, 12280), (70_000, 8), (4099, 4104)]
    workloads = [SWIGLU.workload(shape, dtype) for shape in shapes]
    if not candidate.accepts(workloads[0], device):
        pytest.skip(f"not for {device}")
    with CompilePool(KernelStore(db), 1) as pool:  # a new worker, which has the plugin's path
        library = pool.build(candidate, workloads[0], device).result()
    for workload in workloads:
        check(Kernel(candidate, workload, device, library), workload, "cuda")


@for_pages([*PAGES, ROOT / "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / name if name else page
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
