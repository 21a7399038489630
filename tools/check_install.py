"""Build the sdist and the wheel, and try a stranger's first steps with them.

The wheel, and then the repository's git URL, go into a clean environment outside the checkout,
where the README's first example must run.
"""

import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parent.parent.resolve()


def main() -> None:
    subprocess.run([sys.executable, "-m", "build", str(ROOT)], check=True)
    wheel = max((ROOT / "dist").glob("*.whl"), key=lambda path: path.stat().st_mtime)
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    constraints = ROOT / "requirements" / "constraints.txt"
    for source in (str(wheel), f"git+{ROOT.as_uri()}"):
        with tempfile.TemporaryDirectory() as folder:
            venv.create(folder, with_pip=True)
            python = str(Path(folder) / "bin" / "python")
            install = [python, "-m", "pip", "install", "-q", "--no-compile", "-c", str(constraints)]
            subprocess.run([*install, source], check=True, cwd=folder)
            subprocess.run([python, "-c", example], check=True, cwd=folder)
        print(f"The README's example runs from {source}")


if __name__ == "__main__":
    main()
