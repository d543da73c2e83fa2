"""The command line: a thin layer that imports torch, TVM and XGBoost only where it must."""
