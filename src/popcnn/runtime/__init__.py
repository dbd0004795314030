"""What a user holds: a `Model`, and the `Engine` that it compiles to."""
