"""From a miss to its borrowed kernel, loaded."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from loguru import logger

from tuner.measure.memory import bytes_needed
from tuner.ops import Workload
from tuner.runtime.borrowing.loans import Loan, Loans
from tuner.runtime.borrowing.rules import is_served, may_borrow
from tuner.runtime.catalog import Catalog, capturing
from tuner.runtime.lookup import nearest
from tuner.runtime.plans import Choice
from tuner.schedules.device import Device
from tuner.schedules.template import Template
from tuner.search_db import DatabaseError

_SPARE_GPU_BYTES = 4 << 30  # the check has a context of its own, and must leave the caller room

_FAILED: defaultdict[object, list[dict[str, int]]] = defaultdict(list)  # in this process


def borrow(
    catalog: Catalog,
    workload: Workload,
    device: Device,
    index: int,
    suits: Callable[[Template[Any]], bool] = lambda template: True,
) -> Choice | None:
    """A checked kernel for a miss, which takes seconds the first time. None leaves it to torch."""
    if catalog.fault or not may_borrow(catalog, workload, device):
        return None
    loans = Loans(catalog.path, device)
    kind = catalog.path, device, workload.resized(dict.fromkeys(workload.shape, 0))
    try:
        loan = loans.find(workload)
        if loan is None and not capturing(device) and not nearest(workload, _FAILED[kind]):
            loan = _new_loan(loans, workload, device, index)
        if not (loan and loan.candidate and is_served(loan) and suits(loan.candidate.template)):
            return None
        candidate, template = loan.candidate, loan.candidate.template
        function = candidate.load(workload, device, loan.library)
    except (DatabaseError, OSError, RuntimeError) as error:
        logger.warning("{}: could not borrow a config: {}", workload, error)
        _FAILED[kind].append(workload.shape)
        return None
    scratch = candidate.scratch_bytes(workload, device)
    choice = Choice(template, candidate.config.to_json(), function, candidate, scratch)
    return catalog.completed(choice, workload, device)


def _new_loan(loans: Loans, workload: Workload, device: Device, index: int) -> Loan:
    from tuner.runtime.borrowing.lender import LENDER

    if device.target == "cuda":
        free = torch.cuda.mem_get_info(index)[0]
        if free < bytes_needed(workload, device) + _SPARE_GPU_BYTES:
            raise RuntimeError("the GPU has too little free memory to check one")
    logger.info("{}: borrowing a config, once (TUNER_BORROW=0 runs torch at once)", workload)
    return LENDER.lend(loans, workload, index)
