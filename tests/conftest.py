import gc
import os
import shutil
import signal
import tempfile
from unittest import mock

import pytest

from tests.mock_hub import MockHub
from tests.quick import is_quick

# Before any library reads them: no test may reach the real Hub, or the user's cache or token.
HUB = MockHub()
os.environ.update(HF_ENDPOINT=HUB.url, HF_HOME=tempfile.mkdtemp(), HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["DIFFUSERS_UNIFIED_GITHUB_ENDPOINT"] = f"{HUB.url}/github"  # nor the publishers' system prompts
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # `datasets` counts them on another host
os.environ["no_proxy"] = "127.0.0.1"
for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_TOKEN"):
    os.environ.pop(name, None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored

from tests import tiny  # noqa: E402

# Workers take whole files in order. One of these at the end would leave the other workers idle.
LONGEST_FILES = ("test_page.py", "test_benchmarks.py", "test_ranks.py", "test_streaming.py", "test_docs.py")


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda:0", help="where the tests marked gpu run; cpu tries them without a GPU")


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports no other test, so that it needs none of their packages."""
    is_gpu_test = collection_path.parent == tiny.ROOT / "tests" / "gpu"
    if config.option.markexpr == "gpu" and collection_path.is_file() and not is_gpu_test:
        return True
    return None


def pytest_itemcollected(item):
    if is_quick(item.nodeid):
        item.add_marker(pytest.mark.quick)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage would walk the millions of objects that the imports made


def pytest_unconfigure():
    gc.unfreeze()
    shutil.rmtree(os.environ["HF_HOME"], ignore_errors=True)


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Also freeze what earlier files have imported and cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def short_speed_measurements():
    """`plan` measures the machine for seconds. No test depends on how well."""
    with mock.patch("diffusers_unified.memory.speeds.SAMPLE_BYTES", 4 * 2**20):
        yield


@pytest.fixture
def thumbnail_vae(request, monkeypatch):
    from tests.thumbnail_vae import install

    if not request.node.get_closest_marker("whole_vae"):
        install(monkeypatch)


@pytest.fixture
def hub():
    HUB.reset()
    return HUB


@pytest.fixture(params=tiny.FAMILIES)
def name(request):
    """One checkpoint of each family."""
    return request.param


@pytest.fixture
def pipe(name):
    return tiny.load(name)


@pytest.fixture
def folder(name, tmp_path):
    """A copy of the checkpoint that a test may damage."""
    return tiny.copy(name, tmp_path / "checkpoint")


@pytest.fixture
def sensenova():
    return tiny.load(tiny.SENSENOVA)


@pytest.fixture
def hunyuan():
    return tiny.load(tiny.HUNYUAN)


@pytest.fixture
def dictate(monkeypatch):
    """Makes the model write a given text."""
    from diffusers_unified.engine.sampling import Sampler

    def set_text(pipe, text):
        tokens = iter(pipe.tokenizer.encode(text))
        monkeypatch.setattr(Sampler, "choose", lambda *_: next(tokens))

    return set_text


@pytest.fixture
def use_kernel(monkeypatch):
    """Chooses the native kernel's instruction set, or "none"."""
    from diffusers_unified.native import library

    def use(name):
        monkeypatch.setenv(library.KERNEL_VARIABLE, name)
        library.native_kernel.cache_clear()

    yield use
    library.native_kernel.cache_clear()


@pytest.fixture(scope="session")
def flux(tmp_path_factory):
    """The folder of a small FLUX.1."""
    from tests import tiny_flux

    folder = tmp_path_factory.mktemp("flux")
    tiny_flux.build().save_pretrained(folder)
    return folder
