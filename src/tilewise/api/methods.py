from tilewise.call.wrappers import unwrap as unwrap  # FORWARD
