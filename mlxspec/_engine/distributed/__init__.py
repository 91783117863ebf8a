"""One model on several processes, each of which holds a shard of it."""
