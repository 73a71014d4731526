"""Stores of keys and values that all ranks can reach."""
