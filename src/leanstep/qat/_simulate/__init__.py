"""Rounding in the forward pass, as the integer model will: quantizers, observers and layers."""
