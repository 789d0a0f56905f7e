"""From a pure graph to fused kernels over planned memory."""
