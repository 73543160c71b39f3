from .dtlz import DTLZ as DTLZ
from .single import ackley as ackley
from .single import one_max as one_max
from .single import rastrigin as rastrigin
from .single import rosenbrock as rosenbrock
from .single import sphere as sphere
from .single import trap as trap
from .zdt import ZDT as ZDT
