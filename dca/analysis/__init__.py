"""Statistics on counts and predictions: zero inflation, markers, correlations and gain."""
