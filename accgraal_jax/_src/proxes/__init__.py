"""Penalties and constraints that couple the unknowns, each with its proximal map."""
