"""Apply a fitted model with NumPy."""
