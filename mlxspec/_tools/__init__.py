"""The commands that measure, check, plan, train and launch. Each is a user of the engine."""
