"""The memory that a caller and the CPU's helper threads share. Every field takes 8 bytes."""

import ctypes

MOST_SEATS = 1024
JOB = "kernel", "parameters", "counter", "scratch", "scratch_pitch"


class Seat(ctypes.Structure):
    """One thread's. Its bell is a Python lock, which others release to wake it."""

    _fields_ = (
        ("bell", ctypes.c_void_p),
        ("rung", ctypes.c_int64),
        ("rest_of_two_cache_lines", ctypes.c_int64 * 14),
    )


class Board(ctypes.Structure):
    _fields_ = (
        ("acquire", ctypes.c_void_p),
        ("release", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in JOB),
        ("open_seats", ctypes.c_int64),  # 0 between launches
        ("busy", ctypes.c_int64),
        ("seats", Seat * MOST_SEATS),  # the caller's first
    )


PYTHON_FUNCTIONS = (
    "PyThread_get_thread_ident",
    "PyGILState_Ensure",
    "PyErr_CheckSignals",
    "PyErr_Fetch",
    "PyGILState_Release",
)
ERROR = "error_type", "error", "traceback"


class Progress(ctypes.Structure):
    """One launch's. A kernel knows of the first two fields, and most need only the first."""

    _fields_ = (
        ("next_task", ctypes.c_int64),
        ("should_stop", ctypes.c_void_p),
        ("is_stopped", ctypes.c_int64),
        ("has_overrun", ctypes.c_int64),
        ("main_thread", ctypes.c_uint64),
        *((name, ctypes.c_void_p) for name in (*ERROR, *PYTHON_FUNCTIONS)),
    )
