"""Stand-ins for a GPU: Triton's interpreter gives the numbers, and its compiler the machine code."""
