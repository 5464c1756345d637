"""Benchmarks and experiments. Run each as `python -m examples.benchmarks.NAME`."""
