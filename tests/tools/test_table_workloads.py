import json
from itertools import islice

from tools import table_workloads
from tuner.workloads.entries import Request
from tuner.workloads.listing import list_workloads


def test_the_list_is_a_file_of_workloads_and_its_models_have_their_sizes(tmp_path):
    first = [*islice(table_workloads.workloads(tmp_path), 50)]
    (path := tmp_path / "listed.json").write_text(json.dumps([own.to_json() for own in first]))
    assert list_workloads(Request("cuda"), files=[str(path)]) == first
    models = [str(tmp_path / f"{name}.json") for name in table_workloads.OPEN_MODELS]
    served = list_workloads(Request("cuda", rows=[1], via=["vllm"]), model_names=models)
    shapes = {tuple(own.shape.values()) for own in served}
    assert shapes >= {(1, 28672, 4096), (1, 24576, 4096), (1, 128, 8, 2048, 768)}
