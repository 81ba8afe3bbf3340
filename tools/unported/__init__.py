"""The commands for tasks that the driver does not run yet."""
