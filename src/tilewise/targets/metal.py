"""Forwards."""

from tilewise.targets.abi import MLX_BODY as MLX_BODY  # FORWARD
from tilewise.targets.abi import MLX_PARAMETERS as MLX_PARAMETERS  # FORWARD
from tilewise.targets.abi import length_macro as length_macro  # FORWARD
from tilewise.targets.abi import mlx_array_name as mlx_array_name  # FORWARD
from tilewise.targets.limits import APPLE as APPLE  # FORWARD
