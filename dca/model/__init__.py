"""A fitted model as plain arrays, and its file format."""
