"""Serving, with one package for each engine."""
