"""The pure graph that a tape becomes, and the index arithmetic behind its views."""
