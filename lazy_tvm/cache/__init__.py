"""Plans and kernels kept between flushes and between processes."""
