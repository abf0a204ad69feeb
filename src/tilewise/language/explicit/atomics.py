from tilewise.language.explicit.arrays import atomic_add as atomic_add  # FORWARD
from tilewise.language.explicit.arrays import atomic_and as atomic_and  # FORWARD
from tilewise.language.explicit.arrays import atomic_exchange as atomic_exchange  # FORWARD
from tilewise.language.explicit.arrays import atomic_max as atomic_max  # FORWARD
from tilewise.language.explicit.arrays import atomic_min as atomic_min  # FORWARD
from tilewise.language.explicit.arrays import atomic_or as atomic_or  # FORWARD
from tilewise.language.explicit.arrays import atomic_xor as atomic_xor  # FORWARD
