"""The default configuration, from Kar et al. (2019). A separate module, so that `--help` imports no NumPy."""

SIZE = 50
COMPOSITION = {"S": 0.40, "E": 0.05, "I": 0.05, "W": 0.16}
NEIGHBOURHOOD = "extended"
SWEEPS = 1000
CONVERSION = 0.8
POPULATION = 300
#: The paper's smallest budget.
EVALUATIONS = 27_000

#: Not from the paper: the runs per point of a final front, and probabilities near the default target.
REPLICATES = 32
EXAMPLE = {
    "join_ES": 0.5,
    "join_EP": 0.0,
    "join_EI": 0.75,
    "join_SW": 0.25,
    "break_ES": 0.125,
    "break_EP": 0.5,
    "break_EI": 0.125,
    "break_SW": 0.5,
    "ES_to_EP": 0.0117,
    "EP_to_ES": 0.0,
}
