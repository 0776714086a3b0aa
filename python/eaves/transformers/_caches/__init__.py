"""`Cache`: its layers, their storage, its guards against interrupts, and its files and pickles."""
