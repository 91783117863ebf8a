"""`mlxspec plan`: what fits a machine, from configs alone."""
