import dask
import pytest

from reference.streams import KINDS, as_kind, make_table


@pytest.fixture(scope="package", autouse=True)
def _one_dask_thread():
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture(scope="package")
def rows():
    return make_table(3000)


@pytest.fixture(scope="package", params=KINDS)
def stream(request, rows, tmp_path_factory):
    return as_kind(request.param, rows, tmp_path_factory.mktemp("dataset"))


@pytest.fixture(scope="package")
def chunks(rows):
    """For what does not depend on the kind of stream."""
    return as_kind("function", rows, None)
