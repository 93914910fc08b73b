import pytest
import ray


@pytest.fixture(scope="module")
def local_ray():
    ray.init("local", include_dashboard=False)
    yield
    ray.shutdown()
