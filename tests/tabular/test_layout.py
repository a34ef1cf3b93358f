import re
from pathlib import Path

from sb3_ais import tabular

#: A part may import itself and those before it.
PARTS = ["printed_bounds", "models", "files", "dynamic_programming", "information", "solver", "bounds", "__init__"]


def test_imports_run_one_way():
    root = Path(tabular.__file__).parent
    for path in root.rglob("*.py"):
        allowed = PARTS[: PARTS.index(path.relative_to(root).parts[0].removesuffix(".py")) + 1]
        for other in re.findall(r"(?:from|import) sb3_ais\.tabular\.?(\w*)", path.read_text(encoding="utf-8")):
            assert other in allowed, f"{path} imports {other or 'the whole package'}"
