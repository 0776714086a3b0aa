"""The functions and classes that `eaves` exports. Nothing here imports torch."""
