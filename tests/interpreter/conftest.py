import pytest

from tests.host.conftest import on_cpu  # noqa: F401


@pytest.fixture(autouse=True)
def xla_on_cpu_is_the_oracle(on_cpu):  # noqa: F811
    """A GPU lacks some primitives and dtypes, and rounds others in its own way."""
