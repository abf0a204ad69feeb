"""Devices, arrays and caches: everything that touches hardware or disk.

`device` is the interface that each back end's package implements, and `devices` finds them by name.
`array` and `interop` put arrays, ours and other libraries', on those devices.
"""
