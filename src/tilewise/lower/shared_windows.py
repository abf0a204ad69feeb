from tilewise.ir.passes.reassociation import Place as Place  # FORWARD
from tilewise.ir.passes.reassociation import shared_chains as shared_chains  # FORWARD
