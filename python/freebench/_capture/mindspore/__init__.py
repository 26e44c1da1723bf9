"""MindSpore in PyNative mode. Its calls are opaque calls for the engine, on torch copies of their tensors."""
