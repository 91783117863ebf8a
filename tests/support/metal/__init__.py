"""A stand-in for Metal, so that the code that only a Mac runs can be tested on Linux: `pytest --metal-stand-in`.

MLX writes each custom kernel's real Metal source, g++ compiles it as C++, and a lazy MLX primitive runs it with
SIMD groups and barriers. The stand-in shows nothing of speed, of Apple's compiler and its address spaces, or of the
rounding in MLX's built-in Metal kernels, whose CPU versions run here.
"""
