"""Kernels, then whole steps, on this machine's GPU or else its CPU: `python -m benchmarks`."""

from benchmarks import kernel_speed, step_speed

if __name__ == "__main__":
    kernel_speed.main()
    print()
    step_speed.main([])
