"""The transforms that are fitted before training: genes, size factors and batches."""
