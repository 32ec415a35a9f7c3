"""What the package knows of torch's operations, by their names. There is no other such list.

`OPERATIONS[name]` has the facts about any name. The operations that jump are in `jumps`, since each
needs its own way to be held fixed.
"""

from __future__ import annotations

import re
from collections.abc import Sized
from typing import NamedTuple

from aca._field.jumps import READERS

_READS_INTO_PYTHON = {
    *("item", "tolist", "numpy", "__array__", "__dlpack__", "__repr__"),
    *("__bool__", "__int__", "__index__", "__float__", "__complex__"),
}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_READS_ONLY_SHAPE = {
    *("zeros_like", "ones_like", "full_like", "empty_like"),
    *("rand_like", "randn_like", "randint_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided", "new_tensor"),
}
_DETACHES = {"detach", "data"}
_SAME_VALUES = {
    *("to", "type_as", "float", "double", "clone", "contiguous", "detach", "__getitem__"),
    *("view", "reshape", "expand", "expand_as", "repeat", "unsqueeze", "squeeze", "flatten"),
}
_SELECTS = {"__getitem__", "masked_select"}
_POWERS = {"pow", "square", "sqrt", "rsqrt"}
_MULTIPLIES = {"mul", "rmul", "imul", "multiply"}
_DIVIDES = {"div", "divide", "true_divide", "truediv", "itruediv"}
_INVERTS = {"reciprocal", "rsqrt", "rdiv", "rtruediv"}
_ANGLES = {"atan", "arctan", "atan2", "arctan2", "angle"}
_BRANCH_CUTS = {
    *("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow"),
    *(arc + name for arc in ("a", "arc") for name in ("sin", "cos", "sinh", "cosh", "tanh")),
}
_SIGMOIDS = {"tanh", "sigmoid", "expit", "softsign", "erf", "erfc", "ndtr"}
_EXPONENTIALS = {"exp", "exp2", "expm1"}
_SOFT_KINKS = {"softplus", "logsigmoid", "log_sigmoid", "logaddexp"}
_TWO_KINKS = {"hardtanh", "relu6", "hardsigmoid"}
_NORMALISES = {"normalize", "cosine_similarity"}
_CHOOSES = {
    *("histc", "histogram", "histogramdd", "mode", "unique", "frexp", "grid_sample", "data_ptr"),
    *("slogdet", "eig", "eigh", "svd", "qr", "lu", "lu_factor", "pinv", "pinverse", "lstsq"),
}
_TESTS_FINITENESS = {"isnan", "isinf", "isfinite"}
_NOT_IN_PLACE = {"__index__", "__int__", "__invert__", "__iter__"}

# These are the beginnings of names.
_CLAMPS = ("relu", "clamp", "clip", "hardtanh", "maximum", "minimum", "max", "min")
_BENDS = (
    *_CLAMPS,
    "abs",
    "leaky_relu",
    "prelu",
    "selu",
    "norm",
    "linalg_norm",
    "linalg_vector_norm",
)
_LAYERS = ("linear", "conv", "addmm.", "mm.")  # the last two as TorchScript calls a linear layer
_PRODUCTS = ("matmul", "__matmul__", "mm", "addmm")

# Only a shortcut. A draw that it misses is found later, at the cost of one evaluation.
_MAY_DRAW = re.compile(r"rand|drop|normal(?!ize)|uniform|bernoulli|multinomial|gumbel")


class Facts(NamedTuple):
    """What is known of one operation, or of getting or setting one attribute of a tensor."""

    name: str
    reads_into_python: bool
    """It hands a tensor's values to Python or NumPy, where autograd and tracers cannot follow."""
    reads_into_numpy: bool
    makes_index: bool
    """It reads a tensor into Python as a whole number, as `int(x)` does."""
    prints: bool
    """It reads them only to make text."""
    is_constructor: bool
    """It makes a tensor from Python data. It reads any tensor in that data into Python."""
    reads_only_shape: bool
    """It takes only the shape, the dtype and the device of its first operand."""
    detaches: bool
    has_same_values: bool
    """Its result has only values of its first operand, perhaps in another shape or dtype."""
    selects: bool
    """Given a mask, it picks elements."""
    is_in_place: bool
    may_write: bool
    """It is in place, gives an alias that hides writes, or may update a norm's statistics."""
    may_draw: bool
    may_jump: bool
    clamps: bool
    """Its result may stay exactly at a bound, as a ReLU's does at zero."""
    bends: bool
    """It has a kink."""
    is_sigmoid: bool
    """It goes smoothly from one level to another."""
    is_softmax: bool
    is_exponential: bool
    kinks: int
    """How many it has, sharp or soft. A clamp has one more if it is given both bounds."""
    allocates: bool
    """It makes a tensor, and leaves the filling to other code."""
    normalises: bool
    """It divides a vector by its norm."""
    chooses: bool
    """It makes a discrete choice that no switch can hold, such as a bin, a pivot or a sign."""
    is_power: bool
    multiplies: bool
    divides: bool
    """It divides its first operand by its second."""
    inverts: bool
    """It divides by its first operand."""
    is_angle: bool
    """Its result may jump by π or 2π, as `atan(y / x)` does."""
    has_branch_cut: bool
    """It may jump where its operand is complex."""
    differentiates: bool
    tests_finiteness: bool
    is_layer: bool
    """It is a layer of a network."""
    mixes: bool
    """Each element of its result is a weighted sum of many."""

    def jumps_with(self, keywords: Sized) -> bool:
        """A division jumps only if it is given a rounding mode."""
        return self.may_jump and (self.name not in _ROUNDING_DIVISIONS or len(keywords) > 0)


class _Table(dict[str, Facts]):
    def __missing__(self, name: str) -> Facts:
        is_in_place = _is_in_place(name)
        stem = name.strip("_").removeprefix("special_").removeprefix("linalg_")
        self[name] = Facts(
            name=name,
            reads_into_python=name in _READS_INTO_PYTHON,
            reads_into_numpy=name in ("numpy", "__array__"),
            makes_index=name == "__int__",
            prints=name == "__repr__",
            is_constructor=name in _CONSTRUCTORS,
            reads_only_shape=name in _READS_ONLY_SHAPE,
            detaches=name in _DETACHES,
            has_same_values=name in _SAME_VALUES,
            selects=name in _SELECTS,
            is_in_place=is_in_place,
            may_write=is_in_place or name == "data" or "norm" in name,
            may_draw=bool(_MAY_DRAW.search(name)),
            may_jump=name in READERS,
            clamps=name.startswith(_CLAMPS),
            bends=name.startswith(_BENDS),
            is_sigmoid=stem in _SIGMOIDS,
            is_softmax=stem in ("softmax", "softmin"),
            is_exponential=stem in _EXPONENTIALS,
            kinks=2 if stem in _TWO_KINKS else int(name.startswith(_BENDS) or stem in _SOFT_KINKS),
            allocates="empty" in name,
            normalises=stem in _NORMALISES,
            chooses=stem in _CHOOSES,
            multiplies=stem in _MULTIPLIES,
            is_power=stem in _POWERS,
            divides=stem in _DIVIDES,
            inverts=stem in _INVERTS,
            is_angle=stem in _ANGLES,
            has_branch_cut=stem in _BRANCH_CUTS,
            differentiates=name == "grad" or name.endswith("backward"),
            tests_finiteness=name in _TESTS_FINITENESS,
            is_layer=name.startswith(_LAYERS),
            mixes=name.startswith(_LAYERS + _PRODUCTS),
        )
        return self[name]


OPERATIONS = _Table()

_ROUNDING_DIVISIONS = {name for name in READERS if name.strip("_") in ("div", "idiv", "divide")}

CONVERSIONS = frozenset({"to", "type"})
"""These jump only if they are given an integer dtype."""


def _is_in_place(name: str) -> bool:
    if name in _NOT_IN_PLACE:
        return False
    return name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
