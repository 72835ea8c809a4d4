"""Defines the ops, each with its attributes and shape rule. Backends register kernels by these classes."""
