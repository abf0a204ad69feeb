"""Forward."""

from tilewise.plan.buffers import lay_out as lay_out  # FORWARD
