"""The Triton kernels. `stanchion.ops._gpu` lays out their input and launches them."""
