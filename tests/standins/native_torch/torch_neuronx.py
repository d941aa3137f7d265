"""A stand-in for AWS's package, which gives PyTorch the device "neuron"."""
