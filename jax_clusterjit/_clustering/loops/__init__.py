"""Runs whole iterations of a Python loop inside XLA."""
