"""GRACE's import paths, as aliases of gradwire's classes."""
