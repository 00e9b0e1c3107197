"""Output destinations and file formats."""
