from tilewise.language.explicit.arrays import local as local  # FORWARD
from tilewise.ops.state.trace import StateUpdateTracer as StateUpdateTracer  # FORWARD
from tilewise.ops.tile_map.trace import parallel as parallel  # FORWARD
