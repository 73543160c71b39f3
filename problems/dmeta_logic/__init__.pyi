from .experiment import Experiment as Experiment
from .network import Gate as Gate
from .network import Literal as Literal
from .network import Network as Network
