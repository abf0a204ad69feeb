from tilewise.language.core.context import SHAPE as SHAPE  # FORWARD
from tilewise.language.core.context import zeros_of as zeros_of  # FORWARD
