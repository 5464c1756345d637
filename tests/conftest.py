import jax
import matplotlib
import pytest

matplotlib.use("Agg")
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # the tests' time is compile time


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture(params=["float32", "float64"])
def both_dtypes(request):
    with jax.enable_x64(request.param == "float64"):
        yield


@pytest.fixture(autouse=True)
def release_programs():
    """Each compiled program holds hundreds of memory maps, of which Linux allows 65,530."""
    yield
    jax.clear_caches()
