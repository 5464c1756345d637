"""The implementation. Only the names that `accgraal_jax` exports are stable."""
