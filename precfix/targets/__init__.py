"""What a plan is made for: number formats, TensorRT releases and the build machine."""
