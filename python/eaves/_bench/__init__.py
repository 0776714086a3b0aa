"""What the command line measures: workloads, peers, timing, models and the roofline."""
