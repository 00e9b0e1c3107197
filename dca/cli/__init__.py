"""The ``dca`` command."""
