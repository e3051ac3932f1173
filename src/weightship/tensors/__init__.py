"""Lazy tensors: frozen descriptions that can compute any range of their elements.

torch and NumPy are imported only when elements are read, so that listing a model stays quick.
"""
