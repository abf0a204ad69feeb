from tilewise.language.core.context import ACTIVE as ACTIVE  # FORWARD
from tilewise.language.core.context import UNROLL_BUDGET as UNROLL_BUDGET  # FORWARD
from tilewise.language.core.context import NeedsAnyShapes as NeedsAnyShapes  # FORWARD
from tilewise.language.core.context import NeedsLayout as NeedsLayout  # FORWARD
from tilewise.language.core.context import NeedsValues as NeedsValues  # FORWARD
from tilewise.language.core.context import current as current  # FORWARD
