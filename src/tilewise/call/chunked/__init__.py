"""Running a function on one chunk of its images at a time: for Dask, and for a GPU that is full.

The function is traced once, for the whole images. If they have one size, each chunk is widened by
the graph's reach and run as an image of its own, with the function's own borders; the widening is
then cut off (`runner.py`). Otherwise the graph is divided into frames that are each run in that
way, on the region that the reads by position need (`regions.py`).
"""
