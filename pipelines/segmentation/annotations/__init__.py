"""The folders that annotation tools save."""
