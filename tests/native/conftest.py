import pytest

from diffusers_unified.native import library

UNBUILT = pytest.param(None, marks=pytest.mark.skip(reason="the native kernel is not built"))


@pytest.fixture
def use_kernel(monkeypatch):
    def use(name):
        monkeypatch.setenv(library.KERNEL_VARIABLE, name)
        library.native_kernel.cache_clear()

    yield use
    library.native_kernel.cache_clear()


@pytest.fixture(params=library.instruction_sets() or [UNBUILT])
def kernel(request, use_kernel):
    """Each instruction set that this processor has."""
    use_kernel(request.param)
    return request.param
