"""Stress testing and bisection. The searches and the statistics do no I/O, so that simulations can drive them."""
