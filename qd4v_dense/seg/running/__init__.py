"""mmengine's runner, as the commands use it."""
