import pytest

from diffusers_unified.cli.main import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Returns (exit status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
