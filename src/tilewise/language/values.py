from tilewise.language.core.values import is_symbolic as is_symbolic  # FORWARD
from tilewise.language.core.values import result_type as result_type  # FORWARD
from tilewise.language.core.values import stating as stating  # FORWARD
from tilewise.language.core.values import values_in as values_in  # FORWARD
