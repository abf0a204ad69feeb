from tilewise.language.core.axes import array_axes as array_axes  # FORWARD
