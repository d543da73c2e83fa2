import os

from tests.helpers import script
from tuner.candidates import Candidate
from tuner.ops import get_operator
from tuner.schedules import templates_of
from tuner.schedules.device import cpu_device
from tuner.search_db import KernelStore
from tuner.workers.compiler import CompilePool


def test_a_compiler_goes_without_the_packages_that_are_slow_to_import():
    done = script(
        """
        import sys
        from tuner.candidates import Candidate
        from tuner.ops import get_operator
        from tuner.schedules import templates_of
        from tuner.schedules.device import cpu_device
        from tuner.workers import compiler

        compiler._import_compiler()
        workload, device = get_operator("add").workload((64,), "fp32"), cpu_device(1)
        template = next(t for t in templates_of("add", ["tvm"]) if t.applies(workload, device))
        candidate = Candidate(template, template.configs(workload, device)[0])
        print(compiler._compile(candidate, workload, device)[1:4].decode())
        print(*sys.modules.keys() & {"torch", "ml_dtypes"})
        """
    )
    assert done.stdout.split() == ["ELF"]


def test_a_compiler_is_shown_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    workload, device = get_operator("add").workload((64,), "fp32"), cpu_device(1)
    template = next(t for t in templates_of("add", ["tvm"]) if t.applies(workload, device))
    candidate = Candidate(template, template.configs(workload, device)[0])
    with CompilePool(KernelStore(tmp_path / "tuner.db", cached=False), 1) as pool:
        assert pool.build(candidate, workload, device).result().is_file()
        (worker,) = pool._workers
        assert worker.call(os.getenv, "CUDA_VISIBLE_DEVICES") == ""
