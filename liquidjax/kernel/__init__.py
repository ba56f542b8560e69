"""The CfC's training as one C++ program for a CPU. The JAX code is its definition."""
