from . import datasets as datasets
from . import jit as jit
from . import plot as plot
from . import rng as rng
from . import stats as stats
from .algorithms.ant_colony import AntColony as AntColony
from .algorithms.base import DONE as DONE
from .algorithms.base import PAUSE as PAUSE
from .algorithms.base import Algorithm as Algorithm
from .algorithms.genetic import Genetic as Genetic
from .errors import ClusterError as ClusterError
from .errors import DmetaError as DmetaError
from .errors import InputError as InputError
from .errors import ObjectiveError as ObjectiveError
from .errors import require_between as require_between
from .errors import require_count as require_count
from .errors import suggest as suggest
from .problem import CompiledProblem as CompiledProblem
from .problem import Problem as Problem
from .runtime.minimize import minimize as minimize
from .solutions import Solutions as Solutions
from .spaces import Binary as Binary
from .spaces import Integer as Integer
from .spaces import Real as Real

__version__: str
