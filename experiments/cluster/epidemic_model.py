"""The external program that simulator.py calibrates: `python epidemic_model.py INPUT.json OUTPUT.txt`.

It integrates an SIR epidemic and writes the infected fraction on each day. Like many real simulators it is
unreliable: it deliberately hangs or fails for some parameters.
"""

import json
import sys
import time
from pathlib import Path

STEPS_PER_DAY = 50

if __name__ == "__main__":
    settings = json.loads(Path(sys.argv[1]).read_text())
    transmission, recovery = settings["transmission"], settings["recovery"]
    if transmission > 12 * recovery:
        time.sleep(3600)
    if transmission < recovery / 2:
        sys.exit("The epidemic died out.")
    susceptible, infected, lines = 1 - settings["seeded"], settings["seeded"], []
    for _ in range(settings["days"]):
        for _ in range(STEPS_PER_DAY):
            new_cases = transmission * susceptible * infected / STEPS_PER_DAY
            susceptible -= new_cases
            infected += new_cases - recovery * infected / STEPS_PER_DAY
        lines.append(f"{infected!r}\n")
    Path(sys.argv[2]).write_text("".join(lines))
