from . import plot as plot
from .problem import EnzymeKinetics as EnzymeKinetics
from .problem import enzyme_kinetics as enzyme_kinetics
from .rule import PARAMETERS as PARAMETERS
from .simulation import simulate as simulate
