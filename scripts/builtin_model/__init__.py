"""Trains and scores the built-in model."""
