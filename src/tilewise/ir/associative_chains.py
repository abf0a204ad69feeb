from tilewise.ir.passes.reassociation import find_chains as find_chains  # FORWARD
