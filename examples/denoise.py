"""Denoise a photograph by smoothed total variation, with pixels kept in [0, 1]."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

import accgraal_jax as ag

clean = load_sample_image("flower.jpg")[60:380, 160:480].mean(axis=2) / 255
noisy = clean + 0.12 * np.random.default_rng(0).normal(size=clean.shape)


def energy(image: jax.Array, noisy: jax.Array) -> jax.Array:
    down, across = jnp.diff(image, axis=0)[:, :-1], jnp.diff(image, axis=1)[:-1]
    return jnp.sum((image - noisy) ** 2) / 2 + 0.11 * jnp.sum(jnp.sqrt(down**2 + across**2 + 1e-4))


sol = ag.minimize(energy, noisy, (noisy,), bounds=(0, 1))
print(f"{sol.message} {sol.x.size:,} unknowns, {sol.num_evals} evaluations.")

figure, axes = plt.subplots(1, 2, figsize=(7, 3.8), layout="constrained")
for axis, name, image in zip(axes, ("noisy", "denoised"), (noisy, sol.x)):
    axis.imshow(image, cmap="gray", vmin=0, vmax=1)
    axis.set_title(f"{name}: {-10 * np.log10(np.mean((image - clean) ** 2)):.1f} dB")
    axis.axis("off")
figure.savefig("denoise.png", dpi=100)
print("Saved denoise.png")
