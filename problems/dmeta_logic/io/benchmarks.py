"""Problems that load by name: the bundled example, and the benchmarks of González et al. (2022).

The benchmarks' files come from github.com/cellnopt/cellnopt, under its BSD 2-Clause licence.
"""

from pathlib import Path
from typing import NamedTuple

import dmeta

BASE_URL = "https://raw.githubusercontent.com/cellnopt/cellnopt/319c956e890ed7ae88c8e6e540de7061acfaae00/cno/datasets"


class Benchmark(NamedTuple):
    network_sha256: str
    data_name: str
    data_sha256: str
    credit: str


EXT_LIVER_DATA = ("ExtLiverPCB", "7a5a13c49ec32a78ca71f66ee390bfda98d3430ff7c2269338d9b2e1d8b0b30e")
BENCHMARKS = {
    "LiverDREAM": Benchmark(
        "f7008e6d1c7e3d6b99c592c60a0f44cace3111eb2c2745210cc3de5bbb1f707b",
        "LiverDREAM",
        "bf79b87ce7c3a87b57eab6779b354ee2d22d2461fee4ed70c5331d57f1f482b7",
        "Saez-Rodriguez et al., Mol Syst Biol 5:331, 2009; the DREAM4 challenge",
    ),
    "ExtLiverPCB": Benchmark(
        "69ca428cb9a4bd95d0e9675a452bf73440b4df36fff00476f1880a461fed0905",
        *EXT_LIVER_DATA,
        "Morris et al., PLoS Comput Biol 7(3), 2011; Saez-Rodriguez et al., Mol Syst Biol 5:331, 2009",
    ),
    "ExtLiverBMC2012": Benchmark(
        "d1d7b0686ff8b6d1a758e86b046779013b7922d0bd42cd38eb455c02b752f2f6",
        *EXT_LIVER_DATA,
        "Terfve et al., BMC Syst Biol 6:133, 2012; Morris et al., PLoS Comput Biol 7(3), 2011",
    ),
}
NAMES = ("example", *BENCHMARKS)


def fetch_files(name: str) -> tuple[Path, Path]:
    """Return the network and data paths of a named problem. A benchmark is downloaded on first use."""
    if name == "example":
        directory = Path(__file__).parents[1] / "example"
        return directory / "network.sif", directory / "data.csv"
    if name not in BENCHMARKS:
        raise dmeta.InputError(
            f"Expected a network and its data, or one of the names {', '.join(NAMES)}; "
            f"got only {name!r}.{dmeta.suggest(name, NAMES)}"
        )
    network_sha256, data_name, data_sha256, _ = BENCHMARKS[name]
    return (
        dmeta.datasets.fetch(
            f"logic/data/{name}/network.sif", f"{BASE_URL}/{name}/PKN-{name}.sif", network_sha256
        ),
        dmeta.datasets.fetch(
            f"logic/data/{name}/data.csv", f"{BASE_URL}/{data_name}/MD-{data_name}.csv", data_sha256
        ),
    )


def format_credit(name: str) -> str:
    """Return the attribution of a named problem."""
    if name == "example":
        return "The example is synthetic: a planted model plus noise."
    return f"{name} is the work of {BENCHMARKS[name].credit} (cellnopt/cellnopt, BSD 2-Clause)."
