"""The generated data sets, and readers for real ones of the same shape."""
