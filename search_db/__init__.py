"""Trials, confirmations and winners in SQLite, and the kernels built for them."""

from tuner.search_db.database import Database
from tuner.search_db.kernels import KernelStore
from tuner.search_db.location import database_path
from tuner.search_db.records import Provenance, Standing, Status, Trial, Winner
from tuner.search_db.schema import DatabaseError, LockedError

__all__ = [
    "Database",
    "DatabaseError",
    "KernelStore",
    "LockedError",
    "Provenance",
    "Standing",
    "Status",
    "Trial",
    "Winner",
    "database_path",
]
