"""The attention and mask functions that transformers calls through its two interfaces."""
