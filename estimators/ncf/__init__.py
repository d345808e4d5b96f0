"""Neural collaborative filtering, for recommendations."""
