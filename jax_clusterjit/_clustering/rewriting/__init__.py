"""Routes the calls, operators and loops of the user's code through the layers that record."""
