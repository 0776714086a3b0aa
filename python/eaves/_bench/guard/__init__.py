"""Runs other people's kernels in processes of their own, where they can harm nothing but themselves."""
