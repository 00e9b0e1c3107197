"""Count matrices: storage, validation, dense blocks and thinning."""
