"""`minimize` and `sweep`: the loop, the verdict and the derivative around the method."""
