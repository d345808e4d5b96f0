"""Images with one class each: their formats, and their preprocessing."""
