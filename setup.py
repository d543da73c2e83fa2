"""The packages, the launcher, and the dependencies, one of which follows the environment.

tools/serving/setup.py runs this file with SERVING set, to leave out what only tuning needs.
"""

import runpy
import site
from importlib import metadata

from setuptools import Extension, find_packages, setup

# These stay at the top level but install under `tuner`; links in tuner/ do the same for a checkout.
FOLDERS = ("ops", "schedules", "search_db")
# All of these own the same files, so pip would let a second overwrite the first. The CPU's is the
# default, since the others bring an NCCL that may overwrite torch's.
XGBOOSTS = ("xgboost", "xgboost-cu12", "xgboost-cu13", "xgboost-cpu")
LAUNCHER = runpy.run_path("schedules/toolchain/launcher/sources.py")


def xgboost() -> str:
    """The one that is installed already, in folders that pip hides from `sys.path` in a build."""
    folders = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    found = (name for name in XGBOOSTS if any(metadata.distributions(name=name, path=folders)))
    return next(found, XGBOOSTS[-1])


# None of these may be pinned, since they are installed beside vLLM's and SGLang's own pins.
SERVING_NEEDS = [
    "chardet>=7",
    "gguf>=0.17",
    "loguru>=0.7",
    "markupsafe>=2.1",
    "numpy>=1.26",
    "platformdirs>=4",
    "pydantic>=2.7",
    "rich>=13",
    "torch>=2.11",
    "typer>=0.16",
]
TUNING_NEEDS = [
    "apache-tvm==0.27.*",
    # With a later FFI, TVM's tensorize crashes the process.
    "apache-tvm-ffi>=0.1.14.post0,<0.1.15",
    "cloudpickle>=3",
    f"{xgboost()}>=2.1",
]

setup(
    packages=[
        *find_packages(include=["tuner*"], exclude=[f"tuner.{name}*" for name in FOLDERS]),
        *(f"tuner.{name}" for name in find_packages(include=[f"{name}*" for name in FOLDERS])),
    ],
    package_dir={"tuner": "tuner", **{f"tuner.{name}": name for name in FOLDERS}},
    ext_modules=[
        Extension(
            f"tuner.schedules.toolchain.launcher.{LAUNCHER['build_name']()}",
            list(map(str, LAUNCHER["SOURCES"])),
            extra_compile_args=list(LAUNCHER["FLAGS"]),
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
    install_requires=SERVING_NEEDS + ([] if globals().get("SERVING") else TUNING_NEEDS),
)
