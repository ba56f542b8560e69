"""Training and forecasting as one C++ program for a CPU. The JAX code is its definition."""
