"""The problems of the speed benchmark."""

from collections.abc import Iterator

import numpy as np

from examples.benchmarks import problems as p
from examples.benchmarks.problems import Problem


def tuned_on() -> Iterator[Problem]:
    yield p.fit("logistic", "breast_cancer", False)
    yield p.fit("logistic", "breast_cancer", True)
    yield p.fit("logistic", "fair", False)
    yield p.fit("logistic", "iris", False)
    yield p.fit("softmax", "iris", False)
    yield p.fit("softmax", "wine", False)
    yield p.fit("softmax", "wine", True)
    yield p.fit("poisson", "randhie", False)
    yield p.fit("poisson", "randhie", True)
    yield p.fit("huber", "diabetes", False)
    yield p.fit("huber", "diabetes", True)
    yield p.dummies("poisson", 2000, 12, 20, 4)
    yield p.quadratic(100, 1e5)
    yield p.log_sum_exp(100)
    yield p.transport(150)

    yield p.fit("softmax", "digits", True)
    yield p.fit("softmax", "digits", False)
    yield p.correlated("softmax", 2000, 96, 0.9)
    yield p.correlated("logistic", 300, 3000, 0.5)
    yield p.correlated("poisson", 8000, 380, 0.99)
    yield p.text(4000, 10_000, 40)
    yield p.kernel("breast_cancer", 500)
    yield p.quadratic(1000, 1e4)
    yield p.log_sum_exp(400)
    yield p.transport(500)
    yield p.deblurring(96, 1.5, "china")
    yield p.membrane(100, 10)
    yield p.restoration(128, 0.7)
    yield p.restoration(256, 0.0)
    yield p.restoration(1000, 0.0)

    yield p.over_penalties(p.fit("logistic", "breast_cancer", True), 128)
    yield p.over_penalties(p.fit("logistic", "breast_cancer", False), 16)
    yield p.over_penalties(p.fit("softmax", "digits", True), 16)
    yield p.small_fits("logistic", 10_000, 40)
    yield p.small_fits("huber", 100_000, 20)
    yield p.bootstraps("randhie", 256)
    yield p.over_responses("logistic", "diabetes", 500)
    yield p.transport(32, 0.05, lanes=200)

    yield p.sparse("squares", "diabetes", True, 0.01)
    yield p.sparse("squares", "diabetes", False, 0.001)
    yield p.sparse("logistic", "breast_cancer", True, 0.01)
    yield p.sparse("logistic", "breast_cancer", False, 1e-4)
    yield p.sparse("squares", "digits", False, 0.01)
    yield p.wide_lasso(500, 2000, 30)
    yield p.nonnegative("diabetes")
    yield p.nonnegative("digits")
    yield p.bounded(p.restoration(128, 0.0), 0.2, 0.8)
    yield p.sparse("squares", "diabetes", True, np.geomspace(1e-3, 1, 64))
    yield p.sparse("logistic", "breast_cancer", True, np.geomspace(1e-3, 1, 32))
    yield p.sparse("squares", "randhie", False, np.geomspace(1e-4, 1, 16))


def held_out() -> Iterator[Problem]:
    """Run these only to publish. Once they have guided a change, draw others."""
    yield p.fit("softmax", "anes96", False)
    yield p.fit("logistic", "modechoice", False)
    yield p.fit("huber", "randhie", True)
    yield p.dummies("huber", 1500, 8, 15)
    yield p.correlated("logistic", 1500, 80, 0.8)
    yield p.correlated("poisson", 600, 24, 0.5)
    yield p.kernel("wine", 150)

    yield p.correlated("softmax", 1500, 60, 0.7)
    yield p.correlated("ridge", 200, 2000, 0.8)
    yield p.correlated("logistic", 6000, 300, 0.97)
    yield p.text(2000, 20_000, 60)
    yield p.kernel("digits", 800)
    yield p.deblurring(128, 1.0, "flower")
    yield p.membrane(64, 1)

    yield p.small_fits("poisson", 4000, 60, 8)
    yield p.over_penalties(p.fit("softmax", "wine", True), 64)
    yield p.over_responses("huber", "wine", 1000)
    yield p.transport(20, 0.02, lanes=400)

    yield p.sparse("logistic", "fair", False, 0.003)
    yield p.sparse("squares", "anes96", True, 0.02)
    yield p.wide_lasso(200, 1000, 15)
    yield p.bounded(p.correlated("logistic", 1000, 50, 0.8), -0.1, 0.3)
    yield p.bounded(p.membrane(48, 1), 0.0, 1.0)
    yield p.sparse("logistic", "wine", True, np.geomspace(1e-2, 0.9, 24))
