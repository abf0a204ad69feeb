from tilewise.lower.gpu.threadgroup_reduce import Partials as Partials  # FORWARD
from tilewise.lower.gpu.threadgroup_reduce import divided as divided  # FORWARD
