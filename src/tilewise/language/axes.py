from tilewise.language.core.axes import has_letters as has_letters  # FORWARD
