"""Run every benchmark in this directory, in sequence, and print their tables. `--quick` passes through."""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    for script in sorted(Path(__file__).parent.glob("*.py")):
        if script.name != Path(__file__).name:
            print(f"\n## {script.name}\n", flush=True)
            subprocess.run([sys.executable, script, *sys.argv[1:]], check=True)
