import os

import jax
import matplotlib
import pytest

matplotlib.use("Agg")
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # the tests' time is compile time
if jax.__version_info__ < (0, 11):  # there, the older code generator takes a third of the time
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture(autouse=True)
def release_programs():
    """Each compiled program holds hundreds of memory maps, of which Linux allows 65,530."""
    yield
    jax.clear_caches()
