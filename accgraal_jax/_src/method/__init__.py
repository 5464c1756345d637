"""The pure steps of both variants, shared by the optax transformation and the solver."""
