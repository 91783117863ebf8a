"""Heads that draft a whole block in one pass: DFlash, DFlash 2 and DSpark."""
