"""A stand-in for AWS's package, which gives PyTorch the device "neuron"."""

nki_op = None  # only the native package has this name
