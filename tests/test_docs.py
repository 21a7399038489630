"""Every Python block in the manual runs, a page at a time."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.filterwarnings("ignore", "error::leanstep.DenseCostWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}_blocks.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    runpy.run_path(str(script), run_name="__main__")  # The blocks hold their own assertions.


def test_the_readmes_links_lead_somewhere():
    """MkDocs checks those of the manual."""
    for target in re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", PAGES[0].read_text()):
        assert (ROOT / target).exists(), target
