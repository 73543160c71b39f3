"""Generate a four-gene circuit with 46 free parameters, and data from a planted network.

The data are synthetic. `python -m dmeta_circuit.synthetic FILE` regenerates the bundled example.
"""

import sys
from pathlib import Path

import numpy as np

import dmeta
from dmeta_circuit.circuit import Circuit, Parameters
from dmeta_circuit.reader import parse
from dmeta_circuit.scoring import simulate
from dmeta_circuit.writer import format_parameters

_NUCLEI = {13: range(4096, 4112), 14: range(8192, 8224)}
_FACT_TIMES = (10.55, 24.225, 30.475, 36.725, 42.975, 49.225, 55.475, 61.725, 67.975)
# A simplified model of the gap genes: two mutually repressing pairs between opposed gradients.
# Each entry is the u that a regulator gives at a concentration of 100.
_GENES_ON_GENES = [
    [1.2, -0.8, 0.7, -3.0],
    [-1.0, 1.2, -3.0, -1.0],
    [-0.7, -3.0, 1.0, -0.8],
    [-3.0, 0.8, -1.2, 1.0],
]
_INPUTS_ON_GENES = [[0.8, 2.5, -3.0], [2.0, -3.0, 0.0], [2.5, -1.5, -2.5], [2.8, -3.0, 0.0]]
_BICOID_ON_GENES = [3.5, 5.0, 4.0, 1.5]


def _sample_parameters(rng: np.random.Generator) -> Parameters:
    def perturb(typical: object) -> np.ndarray:
        values = np.asarray(typical, float)
        return (values * rng.uniform(0.85, 1.15, values.shape)).round(6)

    return Parameters(
        R=perturb([18.0] * 4),
        T=perturb(np.divide(_GENES_ON_GENES, 100)),
        E=perturb(np.divide(_INPUTS_ON_GENES, 100)),
        m=perturb(np.divide(_BICOID_ON_GENES, 100)),
        h=perturb([-2.0] * 4),
        D=perturb([0.15] * 4),
        half_life=perturb([9.0] * 4),
        tau=np.full(4, 6.0),
    )


def _get_nuclei(time: float) -> range:
    return _NUCLEI[13 if time < 21.1 else 14]


def _compute_positions(nuclei: range) -> np.ndarray:
    return (np.arange(len(nuclei)) + 0.5) / len(nuclei)


def _compute_inputs(time: float) -> np.ndarray:
    """Return a decaying posterior gradient and two growing terminal domains."""
    position, age = _compute_positions(_get_nuclei(time)), time / 70
    gradient = 130 * (1 - 0.5 * age) / (1 + np.exp((0.3 + 0.2 * age - position) / 0.12))
    posterior = 160 * age**0.5 * np.exp(-(((position - 1) / 0.17) ** 2))
    anterior = 120 * age * np.exp(-((position / 0.12) ** 2))
    return np.column_stack([gradient, posterior, anterior])


def _format_table(times: tuple[float, ...], values: np.ndarray) -> list[str]:
    rows = [(lineage, time) for time in times for lineage in _get_nuclei(time)]
    return [
        f"{lineage} {time:7.3f} " + " ".join(f"{value:8.3f}" for value in row)
        for (lineage, time), row in zip(rows, values, strict=True)
    ]


def _format_file(comment: str, planted: Parameters, facts: np.ndarray, weights: np.ndarray) -> str:
    free = planted.holding((planted.flat() != 0).astype(int))._replace(tau=np.zeros(4, int))
    neutral = planted._replace(R=np.full(4, 20.0), D=np.full(4, 0.1), half_life=np.full(4, 10.0))
    neutral = neutral._replace(T=np.zeros((4, 4)), E=np.zeros((4, 3)), m=np.zeros(4), h=np.zeros(4))
    bias = np.zeros((len(_NUCLEI[13]), 4))
    bias[:, 0] = 50 / (1 + np.exp((_compute_positions(_NUCLEI[13]) - 0.4) / 0.08))
    sizes = {"genes": 4, "external_inputs": 3, "gene_IDs": "ABCD", "external_gene_IDs": "XYZ"}
    sizes |= {"cell_divisions": 1, "nuclei_at_cycle_14": len(_NUCLEI[14]), "diffusion_schedule": "B"}
    limits = {"penalty_strength": "0.0001", "R": "(10, 30) " * 4, **dict.fromkeys("TEmh", "N/A")}
    limits |= {"D": "(0, 0.3) " * 4, "half_life": "(5, 20) " * 4, "tau": "(2, 10) " * 4}
    sections = {
        "comment": [comment],
        "problem": [f"{label}:\n{value}" for label, value in sizes.items()],
        "genotypes": ["bias facts bcd history inputs weights WWWW"],
        "input": format_parameters(neutral),
        "eqparms": format_parameters(planted),
        "tweak": format_parameters(free),
        "limits": [f"{label}:\n{value.strip()}" for label, value in limits.items()],
        "bias": _format_table((0.0,), bias),
        "facts": _format_table(_FACT_TIMES, facts),
        "weights": _format_table(_FACT_TIMES, weights),
        "history": [],
        "inputs": _format_table(
            (0.0, *_FACT_TIMES), np.vstack([_compute_inputs(time) for time in (0.0, *_FACT_TIMES)])
        ),
        "bcd": [
            f"{lineage} {140 * np.exp(-position / 0.3):8.3f}"
            for nuclei in _NUCLEI.values()
            for lineage, position in zip(nuclei, _compute_positions(nuclei))
        ],
    }
    return "\n".join("\n".join([f"${name}", *lines, "$$", ""]) for name, lines in sections.items())


def generate(seed: int = 0, noise: float = 0.03) -> Circuit:
    """Return a synthetic circuit whose `$eqparms` is the planted network. Its `text` is the file.

    The seed varies the parameters and the noise. A fact v has the standard deviation `noise * (v + 20)`.
    """
    rng = np.random.default_rng(dmeta.require_count("seed", seed, 0))
    dmeta.require_between("noise", noise, 0, 1)
    planted, name = _sample_parameters(rng), f"synthetic_{seed}"
    comment = (
        f"SYNTHETIC data, from dmeta_circuit.generate({seed=}, {noise=}). The planted network is eqparms."
    )
    zeros = np.zeros((sum(len(_get_nuclei(time)) for time in _FACT_TIMES), 4))
    exact = simulate(parse(_format_file(comment, planted, zeros, zeros), name)).model.values
    facts = np.maximum(exact + noise * (exact + 20) * rng.standard_normal(exact.shape), 0)
    return parse(_format_file(comment, planted, facts, 20 / (exact + 20)), name)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(generate().text, encoding="utf-8")
