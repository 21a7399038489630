"""Parameters with their state, the steps that their rows have missed, and the guard on reads."""
