"""Forwards."""

from tilewise.targets.abi import CUT_SHORT as CUT_SHORT  # FORWARD
from tilewise.targets.abi import OVERRAN as OVERRAN  # FORWARD
from tilewise.targets.abi import VECTOR_BYTES as VECTOR_BYTES  # FORWARD
from tilewise.targets.abi import uniform_format as uniform_format  # FORWARD
from tilewise.targets.limits import BASELINE as BASELINE  # FORWARD
from tilewise.targets.limits import WgslLimits as WgslLimits  # FORWARD
