"""Any `tf.data.Dataset` as an input, each example of which is made once in a job."""
