"""`mlxspec launch`: a server, and a coding agent that is set up for it."""
