"""Image classifiers: All-CNN, the MNIST network and tf-slim's networks."""
