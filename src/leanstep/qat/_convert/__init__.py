"""From a prepared model to one that stores and computes with integers, in PyTorch."""
