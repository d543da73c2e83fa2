"""Hopper kernels, written in TIRx since no schedule reaches TMA or wgmma."""
