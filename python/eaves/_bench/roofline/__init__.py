"""The measurements behind a roofline: the ceilings of this machine, and the loops of each call."""
