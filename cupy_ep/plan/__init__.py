"""Sizes, argument checks and kernel launches as plain data. Nothing here imports a GPU library."""
