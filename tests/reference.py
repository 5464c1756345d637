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


def one_call_queries(oracle, x0, eta, steps, gamma=0.7, prox=lambda v, _: v, h=lambda _: 0):
    x, bar, H = x0, x0, 0.0
    for _ in range(steps):
        (f_bar, g_bar), a = oracle(bar), (1 + gamma) * eta
        alpha = a / (H + a)
        tau = alpha * eta
        v = bar + alpha * (x - bar) - tau * g_bar
        tilde = np.asarray(prox(v, tau))
        yield tilde
        (f, g), xi = oracle(tilde), (v - tilde) / tau
        G, B = g + xi, f_bar - f - g @ (bar - tilde)
        w = np.clip(2 * (eta * (g_bar + xi) @ G + H * B / a) / (G @ G), 0, a)
        begun = H + w >= eta / 2
        wanted = 0.75 * max(H, a) * curvature(oracle, bar, tilde) / a
        eta = np.clip(wanted, eta / 10, min(a, max(w, eta / 2)))
        if begun:
            x, H = x - w * G, H + w
            bar = tilde if f + h(tilde) <= f_bar + h(bar) else bar
