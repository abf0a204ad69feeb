"""The memory that a caller and the thread pool's workers share. Every field takes 8 bytes."""

import ctypes

MOST_SLOTS = 1024
JOB = "kernel", "parameters", "counter", "scratch", "scratch_pitch"


class ThreadSlot(ctypes.Structure):
    """One thread's state. Its doorbell is a Python lock, which others release to wake it."""

    _fields_ = (
        ("doorbell", ctypes.c_void_p),
        ("rung", ctypes.c_int64),
        ("rest_of_two_cache_lines", ctypes.c_int64 * 14),
    )


class PoolState(ctypes.Structure):
    _fields_ = (
        ("acquire", ctypes.c_void_p),
        ("release", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in JOB),
        ("open_slots", ctypes.c_int64),  # 0 between launches
        ("busy", ctypes.c_int64),
        ("slots", ThreadSlot * MOST_SLOTS),  # the caller's first
    )


PYTHON_FUNCTIONS = (
    "PyThread_get_thread_ident",
    "PyGILState_Ensure",
    "PyErr_CheckSignals",
    "PyErr_Fetch",
    "PyGILState_Release",
)
ERROR = "error_type", "error", "traceback"


class LaunchState(ctypes.Structure):
    """One launch's state. A kernel knows of the first two fields, and most need only the first."""

    _fields_ = (
        ("next_task", ctypes.c_int64),
        ("should_stop", ctypes.c_void_p),
        ("is_stopped", ctypes.c_int64),
        ("has_overrun", ctypes.c_int64),
        ("main_thread", ctypes.c_uint64),
        *((name, ctypes.c_void_p) for name in (*ERROR, *PYTHON_FUNCTIONS)),
    )
