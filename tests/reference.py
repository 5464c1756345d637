"""Both variants in plain NumPy, written from the formulas and sharing no code with the package."""

import numpy as np


def curvature(oracle, x, z):
    """Λ(x; z)."""
    (fx, gx), (fz, gz) = oracle(x), oracle(z)
    change = np.sum((gx - gz) ** 2)
    return 2 * (fx - fz - gz @ (x - z)) / change if change > 0 else np.inf


def paper_queries(oracle, x0, eta, steps, theta=3.0, gamma=0.1):
    nu = gamma / (4 * theta * (1 + gamma) ** 2)
    x = tilde = bar = x0
    beta, H, H_before, eta_before = 1.0, eta, eta, eta
    for _ in range(steps):
        alpha = (1 + gamma) * eta / (H + (1 + gamma) * eta)
        x_next = x - eta * oracle(tilde)[1]
        bar = beta * tilde + (1 - beta) * bar
        hat = x_next + theta * (x_next - x)
        tilde_next = alpha * hat + (1 - alpha) * bar
        lam = min(curvature(oracle, bar, tilde), curvature(oracle, bar, tilde_next))
        eta_next = min((1 + gamma) * eta, nu * H_before * lam / eta_before)
        H_before, H = H, H + eta_next
        beta = 1.0 if eta_next == (1 + gamma) * eta else eta_next / (alpha * H)
        x, tilde, eta_before, eta = x_next, tilde_next, eta, eta_next
        yield tilde


def one_call_queries(oracle, x0, eta, steps, gamma=0.3):
    q = 1 + gamma
    p = q / (2 * np.sqrt(4 + q**2))
    theta = q * (0.5 + p)
    kappa = 1 / (1 + 2 * p + theta**2 / (2 * p))
    bar, x, H = x0, x0 - eta * oracle(x0)[1], eta
    for _ in range(steps):
        a = q * eta
        alpha = a / (H + a)
        tilde = alpha * (x - theta * eta * oracle(bar)[1]) + (1 - alpha) * bar
        yield tilde
        eta = min(a, kappa * H * curvature(oracle, bar, tilde) / a)
        x, H = x - eta * oracle(tilde)[1], H + eta
        if oracle(tilde)[0] <= oracle(bar)[0]:
            bar = tilde
