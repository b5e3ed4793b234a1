"""The peers: other tools that turn an FP32 model into a mixed-precision one."""
