"""Prefix scans: `tw.scan` and `tw.integral`."""
