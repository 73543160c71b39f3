"""The user-defined algorithm from docs/algorithms.md, loaded so that the contract tests cover it."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "algorithms.md"
(_source,) = (
    block
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    if "(dmeta.Algorithm)" in block
)
exec(_source)
Evolution = globals()["Evolution"]
