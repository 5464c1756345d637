"""`minimize` and `sweep`: the loop and the derivative around the method."""
