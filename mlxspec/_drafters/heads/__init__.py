"""What all kinds of head share."""
