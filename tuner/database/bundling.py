"""Write winners and their kernels into a folder that serves by itself."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import tuner
from tuner.database.building import kernel_names
from tuner.ops import operators_of
from tuner.ops.declared import saving
from tuner.ops.declared.op import DeclaredOperator
from tuner.schedules.device import Device
from tuner.schedules.versions import package_version
from tuner.search_db import Database, KernelStore, bundles
from tuner.search_db.records import Batch
from tuner.stored import readable


def write_bundle(batches: Sequence[Batch], source: Path, folder: Path) -> int:
    """Add winners to a bundle, and count the kernels. Those go first: a server may be reading."""
    versions = {name: package_version(name) for name in ("apache-tvm", "apache-tvm-ffi", "torch")}
    operators = {
        op.name: saving.to_json(op.declaration)
        for op in operators_of(DeclaredOperator)
        if op.graphs and any(batch.workload["op"] == op.name for batch in batches)
    }
    bundle = bundles.begin(folder, {"tir-tuner": tuner.__version__, **versions}, operators)
    store, own = KernelStore(source), KernelStore(bundle, cached=False)
    copied: set[str] = set()
    named = []
    for batch in batches:
        workload, trials = readable(batch.workload), []
        for trial in batch.trials:
            names = [trial.kernel] if trial.kernel else []  # of an operator that is not loaded
            if workload:
                names = kernel_names(trial, workload, Device(**batch.device))
            for name in names:
                if name not in copied and (library := store.read(name)):
                    own.add(name, library)
                    copied.add(name)
            # A server without the compiler could not work the name out.
            trials.append(replace(trial, kernel=next((n for n in names if n in copied), None)))
        named.append(replace(batch, trials=trials))
    with Database(bundle, write=True) as database:
        database.merge(named)
    return len(copied)
