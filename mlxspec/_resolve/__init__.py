"""From a name to folders on this disk: the catalogue, the Hub, what fits, and conversion."""
