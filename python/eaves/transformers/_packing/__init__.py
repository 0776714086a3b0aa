"""Finds the packed documents of a forward pass, and runs the model so that they stay apart."""
