"""The base: operations give stand-ins and go on a tape, which runs as one cluster when a value is needed."""
