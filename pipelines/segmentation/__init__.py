"""Images with defect masks: the layouts on disk, the generated set, and training crops."""
