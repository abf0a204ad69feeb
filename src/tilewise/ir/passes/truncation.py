from tilewise.ir.passes.expansions import low_word as low_word  # FORWARD
