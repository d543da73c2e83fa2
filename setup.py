"""The packages, and the dependencies, one of which follows the environment."""

import site
from importlib import metadata

from setuptools import find_packages, setup

# These stay at the top level but install under `tuner`; links in tuner/ do the same for a checkout.
FOLDERS = ("ops", "schedules", "search_db")
# All of these own the same files, so pip would let a second overwrite the first. The CPU's is the
# default, since the others bring an NCCL that may overwrite torch's.
XGBOOSTS = ("xgboost", "xgboost-cu12", "xgboost-cu13", "xgboost-cpu")


def xgboost() -> str:
    """The one that is installed already, in folders that pip hides from `sys.path` in a build."""
    folders = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    found = (name for name in XGBOOSTS if any(metadata.distributions(name=name, path=folders)))
    return next(found, XGBOOSTS[-1])


setup(
    packages=[
        *find_packages(include=["tuner*"], exclude=[f"tuner.{name}*" for name in FOLDERS]),
        *(f"tuner.{name}" for name in find_packages(include=[f"{name}*" for name in FOLDERS])),
    ],
    package_dir={"tuner": "tuner", **{f"tuner.{name}": name for name in FOLDERS}},
    install_requires=[
        "apache-tvm==0.27.*",
        # With a later FFI, TVM's tensorize crashes the process.
        "apache-tvm-ffi>=0.1.14.post0,<0.1.15",
        "chardet>=7",
        "cloudpickle>=3",
        "gguf>=0.17",
        "loguru>=0.7",
        "markupsafe>=2.1",
        "numpy>=1.26",
        "platformdirs>=4",
        "pydantic>=2.7",
        "rich>=13",
        "torch>=2.11",
        "typer>=0.16",
        f"{xgboost()}>=2.1",
    ],
)
