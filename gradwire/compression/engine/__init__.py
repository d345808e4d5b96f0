"""Builds the ops of an exchange, and keeps the state that it changes."""
