"""What a search would tune, without its command line."""

import json

from tuner.checkpoints.source import is_gguf
from tuner.ops import get_operator
from tuner.workloads.entries import Request
from tuner.workloads.listing import list_workloads


def request(*ops, **flags):
    return Request("cuda", list(map(get_operator, ops)), **{"rows": [8], **flags})


def of_model(model, *ops, **flags):
    flags = {"via": [] if is_gguf(str(model)) else ["patch"], **flags}
    return list_workloads(request(*ops, **flags), model_names=[str(model)])


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def sizes(workloads):
    return [tuple(workload.shape.values()) for workload in workloads]
