"""ReSPro's mathematics: a block of any depth as one matrix M and one quadratic form Q."""
