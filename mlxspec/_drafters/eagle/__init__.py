"""EAGLE heads."""
