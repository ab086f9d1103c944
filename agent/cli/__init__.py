"""Argument parsing and printing. `X.py` is a command, and `X_print.py` shows its result."""
