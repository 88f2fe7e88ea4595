"""The Generator beside other engines, each in a process of its own."""
