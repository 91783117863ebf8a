"""`mlxspec bench`: plain decoding against each way of drafting, and against other engines."""
