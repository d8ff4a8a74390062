"""Fast linear transforms: Hartley, circulant convolution, the non-uniform FFT and stencil sums."""
