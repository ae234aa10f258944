"""Which passes and kernels to run, and in what order."""
