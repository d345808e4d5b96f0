"""Trains, evaluates and exports any task. Nothing here knows one model from another."""
