"""Forwards."""

from tilewise.targets.abi import packing as packing  # FORWARD
from tilewise.targets.abi import scratch_offsets as scratch_offsets  # FORWARD
