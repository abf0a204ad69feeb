from tilewise.language.python.bytecode import is_made_up as is_made_up  # FORWARD
