"""Search spaces: the variables of a solution and their values."""

from dmeta.spaces.base import Coding, Space, decode_rows
from dmeta.spaces.binary import Binary
from dmeta.spaces.categorical import Categorical, Mixed
from dmeta.spaces.permutation import Permutation
from dmeta.spaces.real import Integer, Real

__all__ = [
    "Binary",
    "Categorical",
    "Coding",
    "Integer",
    "Mixed",
    "Permutation",
    "Real",
    "Space",
    "decode_rows",
]
