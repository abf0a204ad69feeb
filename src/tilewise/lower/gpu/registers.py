from tilewise.lower.gpu.halo import read_with_border as read_with_border  # FORWARD
