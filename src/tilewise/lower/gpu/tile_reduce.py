from tilewise.lower.gpu.threadgroup_reduce import Cells as Cells  # FORWARD
from tilewise.lower.gpu.threadgroup_reduce import Flags as Flags  # FORWARD
