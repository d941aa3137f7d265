"""Runs a kernel on AWS's simulator or on a device, in a worker process."""
