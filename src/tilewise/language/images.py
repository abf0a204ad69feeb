from tilewise.language.core.images import Window as Window  # FORWARD
from tilewise.language.core.images import image_of as image_of  # FORWARD
from tilewise.language.core.images import value_of as value_of  # FORWARD
from tilewise.language.intrinsics import position as position  # FORWARD
