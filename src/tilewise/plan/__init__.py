"""From a stage graph and its arrays to launches: the planner, and a module for each form."""
