"""Running a function on one chunk of its images at a time: for Dask, and for a GPU that is full.

The function is traced once, for the whole images. Each chunk is widened by the graph's reach and
run as an image of its own, with the function's own borders; the widening is then cut off.
"""
