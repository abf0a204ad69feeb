"""Keeping a device busy with a stream of host arrays, such as a video's frames."""

from tilewise.call.streaming.halos import Halo, halo_of
from tilewise.call.streaming.pinned import Ferry
from tilewise.call.streaming.stages import overlap
from tilewise.runtime.cpu.threads import as_a_task

__all__ = ["Ferry", "Halo", "as_a_task", "halo_of", "overlap"]
