"""The controller: it learns what rounds cost and what drafts earn, and plans each round by that."""
