"""Multi-turn episodes: tools, environments and users' own loops, all over one `chat` function."""
