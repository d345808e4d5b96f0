"""Horovod's own functions, as they were before the drop-in could put gradwire's in their place."""

from types import SimpleNamespace

import horovod.tensorflow as horovod
import horovod.tensorflow.keras as horovod_keras

# Not module attributes, which the drop-in replaces wherever it finds them.
tensorflow = SimpleNamespace(**vars(horovod))
keras = SimpleNamespace(**vars(horovod_keras))
callbacks = SimpleNamespace(**vars(horovod_keras.callbacks))
