"""Shows the engine what does not pass the dispatcher: compiled regions, Triton kernels and hand-written backwards."""
