from tilewise.language.core.images import record as record  # FORWARD
