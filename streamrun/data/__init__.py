"""From files to columns, splits and batch plans, and from streams back to files."""
