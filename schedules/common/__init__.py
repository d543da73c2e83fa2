"""What an operator's CPU and CUDA templates share."""
