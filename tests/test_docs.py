import re

from tests.tiny import ROOT


def test_the_snippets_of_the_api_page_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for snippet in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.DOTALL
    ):
        exec(snippet, names)
    assert "blue circle" in names["edited"].texts[0]
    assert len(names["story"].images) == 1
