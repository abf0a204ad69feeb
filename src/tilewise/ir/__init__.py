"""The intermediate representation: expressions, the stage graph and kernel statements."""
