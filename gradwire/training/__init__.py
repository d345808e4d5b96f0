"""The interface of a task, and the loops that train, evaluate and serve any task."""
