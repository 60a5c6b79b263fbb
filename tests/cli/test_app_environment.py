"""The page starts the same whatever the environment holds, and cleans up however it is ended."""

import os
import signal
import socket

import pytest

from diffusers_unified.cli import app
from diffusers_unified.cli.main import main
from tests.ranks import free_port

pytest.importorskip("gradio")


@pytest.fixture
def environment():
    """The command changes its process for good."""
    before = dict(os.environ)
    yield os.environ
    os.environ.clear()
    os.environ.update(before)


@pytest.mark.filterwarnings("default:The page takes only")
def test_a_proxy_and_gradios_variables_change_nothing(environment, tmp_path, monkeypatch, capsys):
    from diffusers_unified.cli.webui import server

    pages, build_page = [], server.build_page
    monkeypatch.setattr(server, "build_page", lambda backend: pages.append(build_page(backend)) or pages[-1])
    monkeypatch.setattr(app, "_wait_for", lambda _: None)  # stop as soon as it is up
    monkeypatch.setattr("gradio.Blocks.block_thread", lambda _: pytest.fail("GRADIO_DEBUG was obeyed"))
    with socket.socket() as proxy:  # bound but not listening, so it refuses every request
        proxy.bind(("127.0.0.1", 0))
        environment.pop("no_proxy", None)
        environment.update(NO_PROXY="example.invalid", http_proxy=f"http://127.0.0.1:{proxy.getsockname()[1]}")
        environment.update(GRADIO_ALLOWED_PATHS=str(tmp_path), GRADIO_ROOT_PATH="/elsewhere", GRADIO_DEBUG="1")
        assert main(["app", "--port", str(free_port())]) == 130
    printed = capsys.readouterr()
    assert printed.out.startswith("http://127.0.0.1:")
    assert "ignores GRADIO_ALLOWED_PATHS, GRADIO_DEBUG, GRADIO_ROOT_PATH" in printed.err
    assert (pages[0].allowed_paths, pages[0].root_path) == ([], "")
    assert "example.invalid" in environment["no_proxy"]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGHUP")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_is_noted_however_often_it_comes_unless_it_was_ignored(name):
    """test_page.py shows that the uploads are then removed."""
    number, ended = signal.Signals[name], []
    inherited = signal.signal(number, lambda *_: ended.append(True))
    try:
        with app._caught_signals() as caught:
            signal.raise_signal(number)
            signal.raise_signal(number)
        assert (caught, ended) == ([number, number], [])
        signal.raise_signal(number)
        assert ended == [True]

        signal.signal(number, signal.SIG_IGN)  # as nohup does
        with app._caught_signals() as caught:
            signal.raise_signal(number)
        assert caught == []
    finally:
        signal.signal(number, inherited)
