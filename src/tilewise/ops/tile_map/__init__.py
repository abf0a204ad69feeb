"""`tw.map_tiles`: a function that runs once for each tile."""
