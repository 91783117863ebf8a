"""`mlxspec plan`: what fits a machine, and how fast it should run there."""
