import jax
import pytest

from tests.cache.conftest import compiles, empty_cache  # noqa: F401


@pytest.fixture(autouse=True)
def full_precision():
    """A GPU otherwise rounds the factors of a product for some shapes, and not for others."""
    with jax.default_matmul_precision("highest" if jax.default_backend() != "cpu" else None):
        yield
