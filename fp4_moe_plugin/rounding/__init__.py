"""Rounding weights to FP4, for the converter and for loading alike."""
