"""`--learn`: conversations are kept, and the drafter is tuned on them while the machine is idle."""
