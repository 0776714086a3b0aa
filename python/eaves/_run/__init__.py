"""`eaves run`: patches the hosts that each process of a program imports, and adds up what they did."""
