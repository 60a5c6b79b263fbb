import pytest

from diffusers_unified.native import library

UNBUILT = pytest.param(None, marks=pytest.mark.skip(reason="the native kernel is not built"))


@pytest.fixture(params=library.instruction_sets() or [UNBUILT])
def kernel(request, use_kernel):
    """Each instruction set that this processor has."""
    use_kernel(request.param)
    return request.param
