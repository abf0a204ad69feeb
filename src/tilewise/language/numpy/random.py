from tilewise.language.purity import is_generator as is_generator  # FORWARD
from tilewise.language.purity import makes_generators as makes_generators  # FORWARD
