"""The components of the training loop in :mod:`dca.train`."""
