import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    f"{page.name}:{number}": code
    for page in sorted(ROOT.glob("docs/*.md"))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_and_uses_the_package(name, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    assert "from stanchion" in EXAMPLES[name]
    exec(EXAMPLES[name], {})
