"""What every job needs: its context, Ray, compiled kernels and plots."""
