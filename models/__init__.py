"""Networks, losses and metrics: tensors in, tensors out."""
