from tilewise.language.core.axes import decide as decide  # FORWARD
from tilewise.language.core.axes import size_of as size_of  # FORWARD
