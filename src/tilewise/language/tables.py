from tilewise.language.core.tables import static_shape as static_shape  # FORWARD
