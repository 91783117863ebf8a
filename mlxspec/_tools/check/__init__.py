"""`mlxspec check`: whether a pairing is healthy, or this machine's back end."""
