"""PyTorch datasets over a cohort."""
