"""Every Python block of the manual, every docstring example and every example script runs."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import jax
import pytest

import accgraal_jax as ag

ROOT = Path(__file__).parent.parent
PAGES = [
    path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in path.read_text("utf-8")
]
EXPECTED = {
    "breast_cancer": r"accuracy (\S+); scikit-learn's \1.*e-(0[6-9]|1).*128 of 128.*e-(0[5-9]|1)",
    "cross_validation": r"100 × SUCCESS",
    "denoise": r"^SUCCESS",
    "flax_chain": r"test accuracy 0\.(9|89)",
    "lasso_path": r"80 × SUCCESS",
    "tune_penalty": r"Penalty 0\.0\d+: validation loss 0\.[01]",
}


@pytest.fixture(autouse=True)
def as_a_new_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_blocks_run_in_order(page):
    """The blocks hold their own assertions."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "page"})


@pytest.mark.parametrize(
    "name", ["accgraal", "info", "covariance", "scipy_method", "minimize", "sweep", "path", "prox"]
)
def test_docstrings(name):
    failed, attempted = doctest.testmod(inspect.getmodule(getattr(ag, name)))
    assert attempted and not failed


def test_the_api_page_names_every_function_and_option():
    page = (ROOT / "docs/api.md").read_text("utf-8").split("## Full text")[0]
    functions = ag.minimize, ag.sweep, ag.path, ag.accgraal
    options = [name for function in functions for name in inspect.signature(function).parameters]
    names = *(f"ag.{name}" for name in ag.__all__), *ag.prox.__all__, *options
    assert [name for name in names if not re.search(rf"\b{name}\b", page)] == []


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("examples/[!_]*.py")), ids=lambda script: script.stem
)
def test_examples(script, capsys):
    runpy.run_path(str(script))
    assert re.search(EXPECTED[script.stem], capsys.readouterr().out, re.DOTALL)
