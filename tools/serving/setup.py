"""Build the project at the root, without TVM and XGBoost among its dependencies."""

import os
import runpy

os.chdir("../..")
runpy.run_path("setup.py", {"SERVING": True})
