"""Measurements of speed and accuracy. Run each as `python -m benchmarks.NAME --help` from the checkout."""
