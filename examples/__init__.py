"""Short real jobs. Run each as `python examples/NAME.py`."""
