import atexit
import gc

# Taking TensorFlow's modules apart would add half a second to each process of the tests.
atexit.register(gc.freeze)
