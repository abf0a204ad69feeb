"""Forwards."""

from tilewise.ir.statements import enforced as enforced  # FORWARD
from tilewise.ir.statements import limit_of as limit_of  # FORWARD
from tilewise.ir.statements import trip_count_of as trip_count_of  # FORWARD
from tilewise.targets.abi import SHOULD_STOP as SHOULD_STOP  # FORWARD
from tilewise.targets.abi import overrun_error as overrun_error  # FORWARD
