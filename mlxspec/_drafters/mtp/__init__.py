"""Multi-token-prediction heads."""
